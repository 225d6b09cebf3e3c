name: Verify kernel changes

on:
  pull_request:
    paths: ["src/kernels/**.py"]

permissions:
  contents: read

concurrency:
  group: kernelhone-verify-${{ github.ref }}
  cancel-in-progress: true

jobs:
  verify:
    # A fork can edit this line, so also require approval for its workflows in the repository's settings.
    if: github.event.pull_request.head.repo.full_name == github.repository
    # Not the runner that publishes: what a job leaves on a machine can read the next job's token.
    runs-on: [self-hosted, linux, gpu-checks]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          # The merge commit and its parents. The first is the base.
          fetch-depth: 2
          persist-credentials: false

      - name: Install the workload's packages
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet -e .
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - uses: OWNER/kernelhone@COMMIT
        with:
          mode: verify
          command: python train.py --steps 30
          paths: src/kernels

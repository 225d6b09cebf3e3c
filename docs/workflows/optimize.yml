name: Optimize kernels

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: write
  pull-requests: write

# Two runs at once would disturb each other's timings, and share one state folder.
concurrency: kernelhone-batch

jobs:
  optimize:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 480
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          # Otherwise the token is on disk while the workloads run.
          persist-credentials: false

      - name: Install the workloads' packages
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet -e .
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - uses: OWNER/kernelhone@COMMIT
        id: kernelhone
        with:
          mode: batch
          budget: 6h
          publish: draft

      - uses: actions/upload-artifact@v4
        if: always() && steps.kernelhone.outputs.reports
        with:
          name: kernelhone
          path: ${{ steps.kernelhone.outputs.reports }}

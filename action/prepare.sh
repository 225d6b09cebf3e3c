#!/usr/bin/env bash
# Refuses bad inputs and unsafe events before any time is spent, then installs kernelhone.
set -euo pipefail

refuse() {
    echo "::error::$1"
    exit 2
}

[[ $INPUT_MODE =~ ^(batch|verify)$ ]] || refuse "The input 'mode' must be batch or verify."
[[ $INPUT_PUBLISH =~ ^(open|draft|dry-run|none)$ ]] || refuse "The input 'publish' must be open, draft, dry-run or none."
[[ $INPUT_INSTALL =~ ^(true|false)$ ]] || refuse "The input 'install' must be true or false."
[[ $INPUT_REQUIRE_ACCEPTED =~ ^(true|false)$ ]] || refuse "The input 'require-accepted' must be true or false."
[[ $GITHUB_EVENT_NAME != pull_request_target ]] ||
    refuse "pull_request_target would run a pull request's code beside the repository's secrets. Use pull_request."
[[ $INPUT_MODE != batch || $GITHUB_EVENT_NAME != pull_request* ]] ||
    refuse "A batch runs the checkout unconfined and keeps its results, so it does not run on a pull request."
"$INPUT_PYTHON" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    refuse "The input 'python' must name Python 3.11 or later."

if [[ $INPUT_INSTALL == true ]]; then
    "$INPUT_PYTHON" -P -m pip install --quiet "$GITHUB_ACTION_PATH"
fi

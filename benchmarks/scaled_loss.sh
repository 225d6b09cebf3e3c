#!/usr/bin/env bash
# A fusion in third-party code. With gradient accumulation a loss is scaled, and Liger's KL divergence then multiplies
# its kernel's gradient in a pass of its own. Needs: pip install --no-deps liger-kernel==0.8.5
set -euo pipefail
work=${1:-$(mktemp -d)}
liger=$(python -c 'import importlib.util as u; print(u.find_spec("liger_kernel").submodule_search_locations[0])')

mkdir -p "$work"
cp -r "$liger" "$(dirname "$0")/scaled_loss.py" "$work"
git -C "$work" init --quiet
kernelhone optimize --repo "$work" --budget 5m -- python scaled_loss.py

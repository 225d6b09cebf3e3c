#!/usr/bin/env bash
# Optimizes a Qwen3-shaped training step in a scratch repository of liger-kernel's source, then times the
# patch with no help from kernelhone. Needs a GPU, and: pip install --no-deps liger-kernel==0.8.5
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=${1:-$(mktemp -d)}
liger=$(python -c 'import importlib.util as u; print(u.find_spec("liger_kernel").submodule_search_locations[0])')

for side in shipped patched; do
    mkdir -p "$work/$side"
    cp -r "$liger" "$here/train_qwen3.py" "$work/$side"
    git -C "$work/$side" init --quiet
done
time kernelhone optimize --repo "$work/patched" --budget 5m --apply -- python train_qwen3.py

export PYTHONPYCACHEPREFIX="$work/bytecode" PYTHONDONTWRITEBYTECODE=
for side in shipped patched patched shipped shipped patched; do
    echo "$side: $(cd "$work/$side" && python train_qwen3.py)"
done

#!/usr/bin/env bash
# Judges one edit of a paged-attention kernel under a server or under two ranks.
# Usage: run.sh server|ranks NEW_FOLDER [flags of verify]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
git init --quiet "$2"
cp "$here"/*.py "$here/../../kernelhone/kernels/samples/paged_decode.py" "$2"
cd "$2"
git add .
git commit --quiet -m "Add the workloads"
sed -i 's/BLOCK=16,/BLOCK=64,/' paged_decode.py
case $1 in
    server) workload=(--ready 8731 --client "python3 load.py 8731" --metric 'p90 latency: ([0-9.]+)' --metric-goal lower
        -- python3 server.py 8731) ;;
    ranks) workload=(-- python3 -m torch.distributed.run --nproc-per-node 2 --master-port 8732 ranks.py) ;;
esac
python3 -m kernelhone verify --against HEAD "${@:3}" "${workload[@]}"

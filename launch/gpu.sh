#!/usr/bin/env bash
# The GPU tests, then the GPU benchmarks, in the Python environment that is active. It installs
# nothing, needs no network after `t2i-dist fetch`, and gives each part a share of 8 minutes.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
export HF_HUB_OFFLINE=1
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "There is no GPU.")' || exit

status=0
part() { # SECONDS COMMAND...
    timeout --kill-after=5 "$@" || { echo "Failed, or ran out of time: ${*:2}" >&2 && status=1; }
}
part 180 python -m pytest -m gpu -q
part 40 python -m benchmarks.steps
part 80 python -m benchmarks.quality --seeds 1
part 160 python -m benchmarks.training
exit $status

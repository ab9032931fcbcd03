#!/usr/bin/env bash
# The GPU tests and benchmarks, from this tree, on the Python and PyTorch that are active.
#
#   launch/gpu.sh                          both
#   launch/gpu.sh tests [ARGUMENT ...]     the arguments go to pytest
#   launch/gpu.sh benchmarks [KEY=VALUE ...]
#
# It installs nothing and uses no network. It needs the parts that launch/bundle.sh makes, in
# bundle/, or else an installed t2i-dist after `t2i-dist fetch`.
set -euo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python3}

fail() {
    echo "Error: $1" >&2
    exit 1
}

unpack() { # ONE_OF_THE_PARTS
    local count=${1##*-} parts=() missing=() number sum
    for ((number = 1; number <= count; number++)); do
        parts+=("bundle/part-$number-of-$count")
        [[ -f ${parts[-1]} ]] || missing+=("${parts[-1]}")
    done
    ((${#missing[@]} == 0)) || fail "Copy the rest of the bundle, and run again: ${missing[*]}"
    sum=$(cat "${parts[@]}" | cksum)
    [[ $(cat bundle/unpacked/sum 2>/dev/null) != "$sum" ]] || return 0
    rm -rf bundle/unpacked
    mkdir bundle/unpacked
    cat "${parts[@]}" | tar -C bundle/unpacked --no-same-owner -xJ 2>/dev/null ||
        fail "Cannot unpack the bundle: a part is damaged or from another bundle, or xz is missing."
    echo "$sum" >bundle/unpacked/sum
}

tests() {
    "$python" -m pytest -m gpu -q -rfEs --continue-on-collection-errors \
        --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"
}

benchmarks() {
    "$python" -m benchmarks.gpu "$@"
}

[[ ${1-tests} =~ ^(tests|benchmarks)$ ]] || { sed -n '2,9s/^# \{0,1\}//p' launch/gpu.sh >&2 && exit 2; }
if part=$(compgen -G 'bundle/part-*-of-*'); then
    unpack "${part%%$'\n'*}"
    export PYTHONPATH=$PYTHONPATH:$PWD/bundle/unpacked/site T2I_FIXTURES=$PWD/bundle/unpacked/fixtures
    mkdir -p data
    [[ -e data/mnist ]] || ln -sfn ../bundle/unpacked/mnist data/mnist
fi
"$python" - <<'PYTHON'
import sys, torch
from t2i_dist.runtime import gpus
if gpus.unusable() or not torch.cuda.is_available():
    sys.exit(f"Error: {gpus.unusable() or 'There is no GPU.'}")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {sys.version.split()[0]}")
PYTHON

if (($#)); then
    "$@"
else
    status=0
    tests "$@" || status=1
    benchmarks "$@" || status=1
    exit $status
fi

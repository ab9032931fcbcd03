#!/usr/bin/env bash
# From a fresh clone to lint, types and tests. Arguments go to pytest, such as `-m exhaustive`.
set -euo pipefail
EXTRAS="[test,pretrained]"
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

# As root on Debian, the tests start a real Slurm of their own. Elsewhere those tests are skipped.
slurm=(slurmctld slurmd slurm-client munge iproute2 procps)
if ((EUID == 0)) && command -v apt-get >/dev/null && ! dpkg -s "${slurm[@]}" &>/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${slurm[@]}" >/dev/null
fi

ruff check .
ruff format --check .
mypy & # it has one core, and takes minutes at first
types=$!
t2i-dist fetch
pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal "$@"
wait "$types"
# The GPU tests need a process of their own.
if (($# == 0)) && python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    pytest -m gpu
fi

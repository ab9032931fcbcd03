#!/usr/bin/env bash
# Train on several nodes without Slurm. Run it on each node, from the same shared folder.
set -euo pipefail

usage() {
    cat <<'TEXT'
Usage: launch/torchrun.sh [OPTIONS] [--config NAME|FILE] [key=value ...]

  --nodes N            NNODES           how many nodes there are      (1)
  --node-rank R        NODE_RANK        this node's number, from 0    (0 if it is the only one)
  --master HOST        MASTER_ADDR      the address of node 0         (127.0.0.1, likewise)
  --port P             MASTER_PORT      a free port there             (29500)
  --ranks-per-node N   RANKS_PER_NODE                                 (one for each GPU, or 1)
  --restarts N         RESTARTS         after a rank dies             (3)

The second column names the variable that stands in for an option. PYTHON names the interpreter.
TEXT
}

fail() {
    echo "Error: $1" >&2
    exit 2
}

while (($#)); do
    case ${1%%=*} in
    --nodes) name=NNODES ;;
    --node-rank) name=NODE_RANK ;;
    --master) name=MASTER_ADDR ;;
    --port) name=MASTER_PORT ;;
    --ranks-per-node) name=RANKS_PER_NODE ;;
    --restarts) name=RESTARTS ;;
    -h | --help) usage && exit ;;
    *) break ;;
    esac
    [[ $1 == *=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    (($# > 1)) || fail "$1 needs a value."
    printf -v "$name" %s "$2"
    shift 2
done

if [[ ${NNODES:=1} == 1 ]]; then
    : "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}"
fi
[[ -n ${NODE_RANK:-} && -n ${MASTER_ADDR:-} ]] || fail "Several nodes need --node-rank and --master."
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$(dirname "$0")/../.venv/bin/python
    [[ -x $PYTHON && -z ${VIRTUAL_ENV:-} ]] || PYTHON=python3
fi
# torchrun's own `auto` would start a rank for each core of a machine without GPUs.
: "${RANKS_PER_NODE:=$("$PYTHON" -c 'import torch; print(max(1, torch.cuda.device_count()))')}"
: "${MASTER_PORT:=29500}" "${RESTARTS:=3}"
for name in NNODES NODE_RANK MASTER_PORT RANKS_PER_NODE RESTARTS; do
    [[ ${!name} =~ ^(0|[1-9][0-9]*)$ ]] || fail "$name must be a whole number, not '${!name}'."
done
((NODE_RANK < NNODES)) || fail "--node-rank counts from 0, and must be less than --nodes."

((NODE_RANK)) || export PET_LOCAL_ADDR=$MASTER_ADDR
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # or restarted ranks find the dead ones' addresses
exec "$PYTHON" -m t2i_dist.cluster.torchrun \
    --nnodes="$NNODES" --nproc-per-node="$RANKS_PER_NODE" --max-restarts="$RESTARTS" \
    --rdzv-backend=c10d --rdzv-endpoint="$MASTER_ADDR:$MASTER_PORT" \
    --rdzv-conf="is_host=$((NODE_RANK == 0)),read_timeout=600" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGUSR2 -m t2i_dist.train "$@"

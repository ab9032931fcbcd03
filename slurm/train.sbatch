#!/bin/bash
# Train under torchrun on several nodes, and requeue at the time limit or when pre-empted:
#
#   sbatch [--nodes=4 --partition=NAME] slurm/train.sbatch [--config NAME|FILE] [key=value ...]
#
# Activate the environment first, or set PYTHON. There is a rank for each GPU, or RANKS_PER_NODE.
#
#SBATCH --job-name=t2i-dist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --mem=400G
#SBATCH --time=4:00:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

job=$SLURM_JOB_ID
# An array's last task has the id of the whole array.
[[ -v SLURM_ARRAY_TASK_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
cpus=${SLURM_CPUS_PER_TASK:-1}
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > ranks ? cpus / ranks : 1))}
saved_step() { "${PYTHON:-python3}" -m t2i_dist saved-step "$@"; }
start=$(saved_step "$@") || exit

# Slurm signals every process on a node. torchrun exits 1 whatever stopped it, so a shell around it
# tells the signals apart; bash runs a trap only once its command has ended.
# shellcheck disable=SC2016 # each node expands its own rank
node='trap "exit 140" USR2; trap "exit 143" TERM; PET_NODE_RANK=$SLURM_NODEID "$@"; exit'

trap : TERM USR2 # outlast the save
srun --wait=120 --cpus-per-task="$cpus" bash -c "$node" node \
    "${PYTHON:-python3}" -m t2i_dist.cluster.torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" \
    --master-addr="$master" --master-port=$((20000 + SLURM_JOB_ID % 12000)) \
    --signals-to-handle=SIGTERM,SIGINT,SIGUSR2 -m t2i_dist.train "$@"
status=$?
((status)) || exit 0

# Pre-emption and scancel both send TERM, and requeueing would revive a cancelled job.
read -r state preempt_time < <(squeue --noheader --states=all -j "$job" -O State,PreemptTime)
[[ $state == RUNNING ]] || exit "$status"
if [[ $preempt_time != *[0-9]* ]]; then
    ((status == 140)) || exit "$status"
    # A run takes one step even if it is stopped before it starts.
    end=$(saved_step "$@") || exit
    if ((end <= start + 1)); then
        echo "Error: The time ran out before training got going, so the job is not requeued." >&2
        echo "Raise --time, and submit it again." >&2
        exit 1
    fi
fi
echo "Requeueing job $job."
scontrol requeue "$job"
exit "$status"

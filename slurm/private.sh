#!/usr/bin/env bash
# A private Slurm of two nodes, for tests. Needs root, and Debian's slurmctld, slurmd, slurm-client,
# munge and iproute2.
#
#   slurm/private.sh COMMAND [ARGUMENT ...]   run a command against it, and clean up
#   slurm/private.sh                          print a folder of clients for PATH, and stay up
#
# The daemons listen on every address, so they get a network of their own, which only the clients
# in that folder enter. Each node claims 8 GPUs that are not there. Partition `high` pre-empts `low`.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "Error: $1" >&2
    exit 1
}

configure() {
    mkdir "$root"/{bin,state,n1,n2}
    (umask 077 && head -c 128 /dev/urandom >"$root/munge.key")
    echo "127.0.0.1 localhost n1 n2 $HOSTNAME" >"$root/hosts"
    for gpu in {0..7}; do mknod "$root/gpu$gpu" c 1 3; done
    echo "Name=gpu File=$root/gpu[0-7]" >"$root/gres.conf"
    cat >"$root/slurm.conf" <<CONF
ClusterName=private
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$root/munge.socket,cred_expire=10
StateSaveLocation=$root/state
SlurmdSpoolDir=$root/%n
SlurmctldPidFile=$root/slurmctld.pid
SlurmdPidFile=$root/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
MessageTimeout=30
MinJobAge=3600
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n[1-2] NodeHostname=localhost Port=[17001-17002] CPUs=128 RealMemory=1000000 Gres=gpu:8
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2
CONF
}

# The first process of the namespaces: when it ends, the kernel ends all the others.
daemons() {
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # with only 127.0.0.1, name look-ups fail
    mount --bind "$1/hosts" /etc/hosts
    export SLURM_CONF=$1/slurm.conf
    munged --foreground --force --socket="$1/munge.socket" --key-file="$1/munge.key" \
        --pid-file="$1/munge.pid" --seed-file="$1/munge.seed" &
    until [[ -S $1/munge.socket ]]; do sleep 0.05; done
    slurmctld -D &
    slurmd -D -N n1 &
    slurmd -D -N n2 &
    touch "$1/started"
    wait -n
}

# Jobs inherit PATH, and find these too, but they are inside already.
write_clients() {
    local name
    for name in sbatch srun salloc squeue scancel scontrol sinfo; do
        {
            echo '#!/bin/bash'
            printf 'client=%q conf=%q\n' "$(command -v "$name")" "$root/slurm.conf"
            cat <<CLIENT
[[ \$SLURM_CONF == "\$conf" ]] && exec "\$client" "\$@"
SLURM_CONF=\$conf exec nsenter --target $namespaces --net "\$client" "\$@"
CLIENT
        } >"$root/bin/$name"
        chmod +x "$root/bin/$name"
    done
}

ready() {
    [[ -e $root/started && $("$root/bin/sinfo" -h -p low -t idle -o %D 2>/dev/null) == 2 ]]
}

clean_up() {
    if [[ -v namespaces ]]; then
        pkill -KILL --parent "$namespaces" || true # unshare then outlasts all that was inside
        wait "$namespaces" 2>/dev/null || true
    fi
    rm -rf "$root"
}

((EUID == 0)) || fail "A private Slurm needs root."
for program in slurmctld slurmd sbatch munged ip unshare nsenter setpriv pkill; do
    command -v "$program" >/dev/null ||
        fail "$program is missing. Install slurmctld slurmd slurm-client munge iproute2 procps."
done

root=$(mktemp -d -t slurm.XXXXXX)
trap clean_up EXIT
configure
setpriv --pdeathsig KILL unshare --net --pid --fork --mount-proc --kill-child \
    bash -ec "$(declare -f daemons); daemons \"\$1\"" daemons "$root" &>"$root/log" &
namespaces=$!
write_clients
until ready; do
    if ((SECONDS > 120)) || ! kill -0 "$namespaces" 2>/dev/null; then
        tail -n 20 "$root/log" >&2
        fail "Slurm did not start."
    fi
    sleep 0.1
done

if (($#)); then
    PATH=$root/bin:$PATH "$@"
else
    echo "$root/bin"
    wait "$namespaces"
fi

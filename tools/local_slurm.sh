#!/bin/bash
# A two-node Slurm cluster on this machine, for tests: node1 and node2, with 8 CPUs and 4 dummy
# GPUs each.
#
#   local_slurm.sh start DIR
#   local_slurm.sh exec DIR delta-hpc submit config.yaml
#   local_slurm.sh stop DIR
#
# It needs root, and Debian's slurmctld, slurmd, slurm-client, slurm-wlm-basic-plugins, munge and
# iproute2. Everything runs in private network and mount namespaces with only loopback, since srun
# and torchrun listen on every interface, and all state stays in DIR.
set -euo pipefail
(($# >= 2)) || { echo "usage: $0 start|exec|stop DIR [COMMAND...]" >&2; exit 2; }
verb=$1
state=$(realpath -m "$2")
shift 2
export SLURM_CONF=$state/slurm.conf

alive() {  # a recorded process counts only while it has this cluster's config in its environment
    [[ -s $state/$1.pid ]] &&
        grep -qzxF "SLURM_CONF=$SLURM_CONF" "/proc/$(<"$state/$1.pid")/environ" 2>/dev/null
}
dead() { ! alive "$1"; }
within() { nsenter --target "$(<"$state/namespace.pid")" --net --mount --wd="$PWD" "$@"; }
eventually() {
    local deadline=$((SECONDS + 30))
    until "$@" 2>/dev/null; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
    done
}
background() {
    local name=$1
    shift
    setsid "$@" </dev/null &>"$state/$name.log" &
    echo $! >"$state/$name.pid"
}
service() { background "$1" nsenter --target "$(<"$state/namespace.pid")" --net --mount "${@:2}"; }
nodes_idle() { [[ $(within sinfo --noheader --states=idle --format=%D) == 2 ]]; }
queue_empty() { [[ -z $(within squeue --noheader) ]]; }

write_files() {
    mkdir -p "$state"/{controller,node1,node2,gpus}
    rm -f "$state/ready"
    (umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
    for gpu in "$state"/gpus/{0..3}; do [[ -e $gpu ]] || mknod "$gpu" c 1 3; done
    echo "NodeName=node[1-2] Name=gpu File=$state/gpus/[0-3]" >"$state/gres.conf"
    {
        echo "127.0.0.1 localhost $(hostname -s)"
        for n in 1 2; do echo "127.0.0.1$n node$n"; done
        for end in 1 11 12; do echo "::ffff:127.0.0.$end peer$end"; done  # torch looks peers up
    } >"$state/hosts"
    cat >"$SLURM_CONF" <<SETTINGS
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/controller/pid
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n/pid
SlurmdParameters=config_overrides
AuthType=auth/munge
# A requeued job waits for its old credential to expire.
AuthInfo=socket=$state/munge.socket,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=8000 Gres=gpu:4 Feature=gpu
NodeName=node1 NodeAddr=127.0.0.11 Port=16821
NodeName=node2 NodeAddr=127.0.0.12 Port=16822
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
SETTINGS
}

stop() {
    if alive namespace && alive controller; then
        within scancel --partition=debug || true
        eventually queue_empty || echo "some jobs did not end" >&2
    fi
    for name in node1 node2 controller munge namespace; do
        if alive $name; then
            kill "$(<"$state/$name.pid")"
            eventually dead $name || kill -KILL "$(<"$state/$name.pid")"
        fi
        rm -f "$state/$name.pid"
    done
}

start() {
    dead namespace || { echo "a cluster is already running in $state" >&2; exit 1; }
    write_files
    trap 'echo "the cluster did not start; see $state/*.log" >&2; stop' EXIT
    # glibc finds no IPv4 at all if 127.0.0.1 is the only address.
    background namespace unshare --net --mount bash -ec '
        ip link set lo up
        for n in 1 2; do ip address add 127.0.0.1$n/8 dev lo; done
        mount --bind "$1/hosts" /etc/hosts
        touch "$1/ready"
        exec sleep infinity' namespace "$state"
    eventually test -e "$state/ready"
    service munge munged --foreground --force --key-file="$state/munge.key" \
        --socket="$state/munge.socket" --pid-file="$state/munged" --seed-file="$state/munge.seed"
    eventually test -S "$state/munge.socket"
    service controller slurmctld -D -c -i
    for node in node1 node2; do
        service $node unshare --uts sh -c 'hostname "$0" && exec slurmd -D -N "$0"' $node
    done
    eventually nodes_idle
    trap - EXIT
}

case $verb in
    start | stop) $verb ;;
    exec) alive namespace || { echo "no cluster is running in $state" >&2; exit 1; }; within "$@" ;;
    *) echo "unknown verb: $verb" >&2; exit 2 ;;
esac

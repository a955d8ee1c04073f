#!/usr/bin/env bash
# Slurm on this machine: a head and two nodes, each with its own network and host name, and no accounting.
# Jobs in `urgent` preempt those in the other partitions, each of which treats its victims in another way.
source "$(dirname "$0")/../sandbox.sh"
needs_cgroups=false

install() { apt_install slurm-wlm munge; }

boot() {
    local node
    mkdir -p /run/munge /run/gpu /var/lib/{munge,slurmctld,slurmd-node1,slurmd-node2} /etc/slurm
    head -c 128 /dev/urandom >/run/munge/key && chmod 600 /run/munge/key
    munged --force --key-file=/run/munge/key --log-file=/var/log/munged.log
    # Copies of /dev/null stand in for GPUs.
    mknod /run/gpu/0 c 1 3 && mknod /run/gpu/1 c 1 3
    echo 'Name=gpu File=/run/gpu/[0-1]' >/etc/slurm/gres.conf
    cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdLogFile=/var/log/slurmd-%n.log
SlurmctldLogFile=/var/log/slurmctld.log
MailProg=/bin/true
MpiDefault=none
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
# A requeued job waits until its old credential has expired.
AuthInfo=cred_expire=10
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-2] CPUs=8 RealMemory=32000 Gres=gpu:2 Features=fast
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=cancelling Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=abrupt Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONF
    printf '10.77.0.11 node1\n10.77.0.12 node2\n' >>/etc/hosts
    slurmctld -D >/dev/null 2>&1 &
    for node in 1 2; do
        ip netns add "node$node"
        ip link add "to$node" type veth peer name eth0 netns "node$node"
        ip link set "to$node" master cluster up
        ip -n "node$node" address add "10.77.0.1$node/24" dev eth0
        ip -n "node$node" link set eth0 up
        ip -n "node$node" link set lo up
        # Each node has a /mnt that the other cannot see.
        nsenter "--net=/run/netns/node$node" unshare --uts --mount \
            sh -c "hostname node$node && mount -t tmpfs tmpfs /mnt && exec slurmd -D" >/dev/null 2>&1 &
    done
}

ready() { [ "$(sinfo -h -p main -t idle -o %D)" = 2 ]; }

main "$@"

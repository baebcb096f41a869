# Run by cluster.sh. Needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
# Each node has a name and a network of its own. There is no accounting, as on some real sites.
set -euo pipefail
state=$1
mount -t tmpfs tmpfs /run  # for sockets and the names of networks
hostname login
printf '127.0.0.1 localhost\n10.77.0.10 login\n10.77.0.1 node1\n10.77.0.2 node2\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.10/24 dev switch
ip link set switch up

mkdir -p /run/munge /run/slurm/state
(umask 077 && head -c 1024 /dev/urandom >/run/munge/key)
munged --force --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=otx
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MessageTimeout=30
NodeName=node[1-2] CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
END
echo "SLURM_CONF='$SLURM_CONF'" >"$state/environment"
slurmctld -c

for number in 1 2; do
    node=node$number
    ip netns add $node
    ip link add to-$node type veth peer name eth0 netns $node
    ip link set to-$node master switch up
    ip -n $node address add 10.77.0.$number/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    nsenter --net=/run/netns/$node unshare --uts sh -c "hostname $node && slurmd"
done

for _ in $(seq 120); do
    [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ] && exit
    sleep 0.5
done
tail "$state"/*.log >&2
exit 1

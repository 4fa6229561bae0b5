# shellcheck shell=bash
# The second part of a node's process 1: the driver, the network, opensm and sshd.
set -eu
trap 'echo "vhca: this step of the boot failed: $BASH_COMMAND"' ERR
export PATH=/usr/sbin:/usr/bin

# shellcheck source=qemu-config/guest/driver.sh
. /opt/vhca/driver.sh
if [[ $VHCA_LINK != ib ]]; then
    # ib_core then finds every address at once, so the GID table is whole and always in one order.
    for setting in /proc/sys/net/ipv6/conf/eth*/accept_dad; do echo 0 >"$setting"; done
    configure_network ethernet
fi
load_driver

ulimit -l unlimited -n 65536
# opensm waits for much of the time, so the rest of the boot goes on beside it.
start_opensm
[[ $VHCA_LINK != ib ]] || configure_network ethernet

IFS= read -r -d '' workdir </opt/vhca/workdir
[[ ! -e /opt/vhca/provider ]] || /opt/vhca/own-root/mount
# cli/src/cluster/shares.rs writes the commands.
busybox sh -e /opt/vhca/mounts

exec {sshd}< <(exec /usr/sbin/sshd -D -e 2>&1)
while read -r -u "$sshd" line && [[ $line != 'Server listening'* ]]; do echo "$line"; done
[[ -n $line ]]
busybox cat <&"$sshd" >/var/log/sshd.log &

# shellcheck source=qemu-config/guest/agent.sh
. /opt/vhca/agent.sh
if [[ $VHCA_SM == opensm ]]; then
    # opensm ignores a join that comes during its first sweep, and IPoIB would retry only after 2 s.
    echo "vhca: waiting for opensm to reach port $VHCA_PORT of the first HCA"
    ports=("$ipoib"/device/infiniband/*/ports/"$VHCA_PORT"/state)
    until read -r _ state <"${ports[0]}" && [[ $state == ACTIVE ]]; do check_opensm; pause; done
    check_opensm
fi
if [[ $VHCA_SM != none ]]; then
    configure_network ipoib
    restore_subnet_after_resets {port}>&- &
fi
if [[ $VHCA_SM == opensm ]]; then
    # IPoIB has a carrier once the manager has let it join its group. A site's files or a slow link may forbid that.
    patience=$((SECONDS + 10))
    until read -r carrier <"$ipoib/carrier" && ((carrier || !VHCA_EXPECTS_IPOIB && SECONDS > patience)); do pause; done
fi
echo "vhca: ready"
serve_requests "$workdir"

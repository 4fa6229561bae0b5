# shellcheck shell=bash
# Functions that load the driver and the services on it. They need the variables of /opt/vhca/settings.

load_driver() {
    local needed devices
    if [[ $VHCA_DRIVER == rxe ]]; then
        modprobe rdma_rxe && rdma link add rxe0 type rxe netdev roce0
        return
    elif [[ $VHCA_DRIVER == own ]]; then
        IFS=, read -r -a needed <<<"$(modinfo -F depends /opt/vhca/vhca.ko)"
        ((${#needed[@]} == 0)) || modprobe --all "${needed[@]}"
    fi
    busybox insmod /opt/vhca/vhca.ko
    devices=(/sys/class/infiniband/*_0)
    if [[ $VHCA_DRIVER == vhca && ! -e ${devices[0]} ]]; then
        echo "vhca: the driver did not bring up the device"
        return 1
    fi
}

# $1 is ethernet or ipoib. cli/src/cluster/network.rs writes the commands.
configure_network() {
    busybox sh -e "/opt/vhca/network/node$VHCA_NODE.$1"
}

start_opensm() {
    [[ $VHCA_SM/$VHCA_NODE != opensm/0 ]] || opensm --daemon --pidfile /run/opensm.pid >/dev/null
}

# opensm cannot open a device again, and spins once its own has gone.
stop_opensm() {
    local id name
    if read -r id </run/opensm.pid && read -r name <"/proc/$id/comm" && [[ $name == opensm ]]; then
        kill -KILL "$id"
    fi
    : >/run/opensm.pid
} 2>/dev/null

# A device that has been reset, or whose driver has been loaded again, comes back with a new ib0.
restore_subnet_after_resets() {
    local known index
    set +e
    trap - ERR
    read -r known </sys/class/net/ib0/ifindex
    ip -oneline monitor link | while read -r; do
        read -r index 2>/dev/null </sys/class/net/ib0/ifindex || index=
        [[ $index != "$known" ]] || continue
        known=$index
        stop_opensm
        [[ -n $index ]] || continue
        start_opensm
        configure_network ipoib
    done
}

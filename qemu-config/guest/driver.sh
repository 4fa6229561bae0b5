# shellcheck shell=bash
# Functions that load the driver and the services on it. They need the variables of /opt/vhca/settings.

ipoib=/sys/class/net/ib$((VHCA_PORT - 1))

# Loads the module in the file $1, after those that it needs.
insert_module() {
    local needed
    IFS=, read -r -a needed <<<"$(modinfo -F depends "$1")"
    ((${#needed[@]} == 0)) || modprobe --all "${needed[@]}"
    busybox insmod "$1"
}

load_driver() {
    local devices
    if [[ $VHCA_DRIVER == rxe ]]; then
        modprobe rdma_rxe && rdma link add rxe0 type rxe netdev roce0
        return
    elif [[ $VHCA_DRIVER == siw ]]; then
        # The kernel of --kernel must have its own.
        if [[ -e /opt/vhca/siw.ko ]]; then insert_module /opt/vhca/siw.ko; else modprobe siw; fi &&
            rdma link add siw0 type siw netdev iwarp0
        return
    elif [[ $VHCA_DRIVER == own ]]; then
        insert_module /opt/vhca/vhca.ko
        return
    fi
    busybox insmod /opt/vhca/vhca.ko
    devices=(/sys/class/infiniband/*_0)
    if [[ ! -e ${devices[0]} ]]; then
        echo "vhca: the driver did not bring up the device"
        return 1
    fi
}

# $1 is ethernet or ipoib. cli/src/cluster/network.rs writes the commands.
configure_network() {
    busybox sh -e "/opt/vhca/network/node$VHCA_NODE.$1"
}

start_opensm() {
    [[ $VHCA_SM/$VHCA_IS_MANAGER == opensm/1 ]] || return 0
    local gid gids=(/sys/class/infiniband/*/ports/"$VHCA_PORT"/gids/0)
    read -r gid <"${gids[0]}"
    gid=${gid//:/}
    opensm --daemon --pidfile /run/opensm.pid --guid "0x${gid:16}" ${VHCA_PREFIX:+--subnet_prefix "$VHCA_PREFIX"} >/dev/null
}

# With a site's files, opensm may go on without one that it cannot parse, or never bring the subnet up.
check_opensm() {
    if ((!VHCA_EXPECTS_IPOIB)) && grep -s -m 1 -B 3 -e 'PARSE ERROR' -e 'No routing engine able' /var/log/opensm.log; then
        echo "vhca: opensm cannot work with the files of --opensm-conf or --partitions"
        busybox poweroff -f
    fi
}

# opensm cannot open a device again, and spins once its own has gone.
stop_opensm() {
    local id name
    if read -r id </run/opensm.pid && read -r name <"/proc/$id/comm" && [[ $name == opensm ]]; then
        kill -KILL "$id"
    fi
    : >/run/opensm.pid
} 2>/dev/null

# A device that has been reset, or whose driver has been loaded again, comes back with a new IPoIB interface.
restore_subnet_after_resets() {
    local known index
    set +e
    trap - ERR
    read -r known <"$ipoib/ifindex"
    ip -oneline monitor link | while read -r; do
        read -r index 2>/dev/null <"$ipoib/ifindex" || index=
        [[ $index != "$known" ]] || continue
        known=$index
        stop_opensm
        [[ -n $index ]] || continue
        start_opensm
        configure_network ipoib
    done
}

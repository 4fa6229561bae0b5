#!/bin/sh
# Starts a guest of yours with an HCA of `vhca serve`. The rest of the arguments go to QEMU:
#
#     qemu.sh "$XDG_RUNTIME_DIR/vhca/hca0" -drive file=guest.qcow2,if=virtio
#
# The path of the socket must have no double quote or backslash.
set -eu
[ $# -ge 1 ] || { echo "usage: qemu.sh SOCKET [ARGUMENT]..." >&2 && exit 2; }
socket=$1
shift

# Some hosts have a /dev/kvm that opens and then hangs the guest. They lack these flags.
accel=tcg
if grep -qwE 'vmx|svm' /proc/cpuinfo && [ -w /dev/kvm ]; then accel=kvm; fi

# With the default x-msg-timeout, QEMU drops the HCA for good if the server is stopped for 5 s.
exec qemu-system-x86_64 -accel $accel -cpu max -smp 2 \
    -m 2G -machine q35,memory-backend=vhca-ram \
    -object memory-backend-memfd,id=vhca-ram,size=2G,share=on \
    -device '{"driver":"vfio-user-pci","id":"vhca0","x-msg-timeout":2147483647,"socket":{"type":"unix","path":"'"$socket"'"}}' \
    "$@"

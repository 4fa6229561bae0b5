# shellcheck shell=sh disable=SC2154 # ssh_config sets `socket`.
# Succeeds if the ssh that runs this may become the master of the control socket. Of two that start
# together only one may, or the slower would warn that the socket exists.
[ ! -S "$socket" ] || exit 0
set -C
{ echo "$PPID" >"$socket.claim"; } 2>/dev/null && exit 0
# An earlier master, or an ssh that failed to connect, has left its claim.
read -r claimant <"$socket.claim" && [ ! -e "/proc/$claimant" ] && echo "$PPID" >|"$socket.claim"

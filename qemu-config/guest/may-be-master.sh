# shellcheck shell=sh disable=SC2154 # ssh_config sets `socket`.
# Succeeds if the ssh that runs this may become the master of the control socket. Of two that start
# together only one may, or the slower would warn that the socket exists. A socket that exists now
# proves nothing, because its master may be about to exit.
exec 9>>"$socket.claim"
flock 9 || exit 1
# An earlier master, or an ssh that failed to connect, leaves a claim whose process is gone.
if read -r claimant <"$socket.claim" && [ -e "/proc/$claimant" ]; then
    exit 1
fi
echo "$PPID" >"$socket.claim"

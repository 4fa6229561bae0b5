# shellcheck shell=bash
# Every ssh session reads this. It begins in the shared working directory.

# Runs the command of `vhca run`, whose arguments come in a file so that no shell rewrites them.
vhca_run() {
    local -a command
    local status stderr held process name
    mapfile -d '' command </opt/vhca/command
    # The shell's own notice of a killed command is not the command's output.
    exec {stderr}>&2 2>/dev/null
    (exec -- "${command[@]}" 2>&"$stderr" {stderr}>&-)
    status=$?
    # ssh waits for everything that holds its streams, but the run is over when the command is.
    for held in /proc/[0-9]*/fd/*; do
        [[ $held -ef /proc/$$/fd/1 || $held -ef /proc/$$/fd/$stderr ]] || continue
        process=${held%/fd/*}
        read -r name <"$process/comm"
        [[ $process == "/proc/$$" || $name == sshd-session ]] || kill -KILL "${process#/proc/}"
    done
    return "$status"
}

IFS= read -r -d '' vhca_workdir </opt/vhca/workdir
cd "$vhca_workdir" || exit
[[ -v SSH_ORIGINAL_COMMAND ]] || exec bash --login
eval "$SSH_ORIGINAL_COMMAND"

# shellcheck shell=bash
# Every ssh session reads this. It begins in the shared working directory.

# Runs the command of `vhca run`, whose arguments come in a file so that no shell rewrites them.
vhca_run() {
    local -a command
    local status process stderr
    mapfile -d '' command </opt/vhca/command
    # The shell's own notice of a killed command is not the command's output.
    exec {stderr}>&2 2>/dev/null
    (exec -- "${command[@]}" 2>&"$stderr" {stderr}>&-)
    status=$?
    # ssh waits for everything that holds its streams, but the run is over when the command is.
    for process in /proc/[0-9]*; do
        [[ $process == "/proc/$$" ]] && continue
        if [[ $process/fd/1 -ef /proc/$$/fd/1 || $process/fd/2 -ef /proc/$$/fd/$stderr ]]; then
            kill -KILL "${process#/proc/}"
        fi
    done
    return "$status"
}

IFS= read -r -d '' vhca_workdir </opt/vhca/workdir
cd "$vhca_workdir" || exit
[[ -v SSH_ORIGINAL_COMMAND ]] || exec bash --login
eval "$SSH_ORIGINAL_COMMAND"

# shellcheck shell=bash
# Every ssh session reads this file, and so begins in the shared working directory.

# Runs the command of `vhca run`, whose arguments come in a file so that no shell rewrites them.
vhca_run() {
    local -a command
    local status stderr held name
    mapfile -d '' command </opt/vhca/command
    # vhca passes a signal to the whole session, and this shell must outlive the command.
    trap : HUP INT TERM
    # The shell's own notice of a killed command is not the command's output.
    exec {stderr}>&2 2>/dev/null
    echo "$$ running" >/run/vhca-command
    (exec -- "${command[@]}" 2>&"$stderr" {stderr}>&-)
    status=$?
    echo "$$ $status" >/run/vhca-command
    # ssh waits for everything that holds its streams, but the run is over when the command is.
    for held in /proc/[0-9]*/fd/*; do
        [[ $held != /proc/$$/* ]] || continue
        if [[ $held -ef /proc/$$/fd/1 || $held -ef /proc/$$/fd/$stderr ]]; then
            read -r name <"${held%/fd/*}/comm"
            [[ $name != sshd-session ]] || continue
        else
            # A filter of this session may write to a file.
            [[ $held == */fd/0 && -p $held && $(<"${held%/fd/0}/stat") == *" $$ "* ]] || continue
        fi
        # shellcheck source=qemu-config/guest/leftovers.sh
        . /opt/vhca/leftovers.sh
        end_leftovers "$stderr"
        break
    done
    return "$status"
}

# A plain mpirun uses every node, and the HCA or nothing. Open MPI takes UCX only for cards that it
# knows, unless it is told otherwise. UCX's strong fence needs a flush that it has only for mlx5.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    PRTE_MCA_prte_default_hostfile=/opt/vhca/nodes OMPI_MCA_pml=ucx OMPI_MCA_osc=ucx \
    OMPI_MCA_btl=self OMPI_MCA_opal_common_ucx_devices=any OMPI_MCA_opal_common_ucx_tls=any \
    UCX_TLS=^tcp UCX_FENCE_MODE=weak

IFS= read -r -d '' vhca_workdir </opt/vhca/workdir
cd "$vhca_workdir" || exit
[[ -v SSH_ORIGINAL_COMMAND ]] || exec bash --login
eval "$SSH_ORIGINAL_COMMAND"

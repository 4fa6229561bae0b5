# shellcheck shell=bash
# Every ssh session reads this file, and so begins in the shared working directory.

# Sets the variables of --env.
vhca_export() {
    local -a vhca_variables
    mapfile -d '' vhca_variables </opt/vhca/environment
    ((${#vhca_variables[@]} == 0)) || export -- "${vhca_variables[@]}"
}

# Becomes a command of the user's, with those variables, and in the root of --root if there is one.
vhca_enter() {
    local -a vhca_variables
    if [[ ! -e /opt/vhca/provider ]]; then
        vhca_export && exec -- "$@"
    fi
    mapfile -d '' vhca_variables </opt/vhca/environment
    # shellcheck disable=SC2016 # The root's own shell expands these.
    exec /opt/vhca/chroot /opt/vhca/root /opt/vhca/busybox env -- "${vhca_variables[@]}" \
        /bin/sh -c 'cd "$1" && shift && exec "$@"' vhca "$vhca_workdir" "$@"
}

# Becomes the shell of a login to the root of --root.
vhca_log_in() {
    local shell=/bin/bash libraries=/opt/vhca/system/usr/lib/x86_64-linux-gnu
    # scp needs a server that sees that root, which may have none.
    [[ ${SSH_ORIGINAL_COMMAND-} != /usr/lib/openssh/sftp-server* ]] ||
        vhca_enter "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" /opt/vhca/system/usr/lib/openssh/sftp-server
    [[ -e /opt/vhca/root$shell || -e /opt/vhca/root/usr$shell ]] || shell=/bin/sh
    SHELL=$shell vhca_enter "$shell" ${SSH_ORIGINAL_COMMAND+-c "$SSH_ORIGINAL_COMMAND"}
}

# Marks a line of vhca's own, which those variables must not disturb.
vhca_own() {
    :
}

# Runs the command of `vhca run`, whose arguments come in a file so that no shell rewrites them.
vhca_run() {
    local -a vhca_command
    mapfile -d '' vhca_command </opt/vhca/command
    vhca_supervise /run/vhca-command "${vhca_command[@]}"
}

# Runs a command of `vhca exec`, after a token $1 that tells its session from the others.
vhca_exec() {
    vhca_supervise /dev/null "${@:2}"
    set -- "$1" $?
    # ssh ends with 255 for its own failures too, so vhca asks with vhca_confirm.
    (($2 != 255)) || : >"/dev/shm/vhca-exec-$1"
    return "$2"
}

vhca_confirm() {
    rm "/dev/shm/vhca-exec-$1"
}

# Gives the session with the token $1 the signal $2. That session may not have begun yet.
vhca_signal() {
    local file
    while ((SECONDS < 10)); do
        while read -r file; do
            # Only the session's leader has a pid that is a session's id.
            pkill "-$2" --session "${file//[^0-9]/}" && return
        done < <(grep -aslF "SSH_ORIGINAL_COMMAND=vhca_exec $1 " /proc/[0-9]*/environ | sort -t/ -nk3)
        sleep 0.1
    done
}

# Runs a command, keeps its state in the file $1, and ends what would keep the session open after it.
vhca_supervise() {
    local status stderr held name
    # vhca passes a signal to the whole session, and this shell must outlive the command.
    trap : HUP INT TERM
    # The shell's own notice of a killed command is not the command's output.
    exec {stderr}>&2 2>/dev/null
    echo "$$ running" >"$1"
    (exec 2>&"$stderr" {stderr}>&- && vhca_enter "${@:2}")
    status=$?
    echo "$$ $status" >"$1"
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
    PRTE_MCA_prte_default_hostfile=/opt/vhca/nodes OMPI_MCA_orte_default_hostfile=/opt/vhca/nodes \
    OMPI_MCA_pml=ucx OMPI_MCA_osc=ucx \
    OMPI_MCA_btl=self OMPI_MCA_opal_common_ucx_devices=any OMPI_MCA_opal_common_ucx_tls=any \
    UCX_TLS=^tcp UCX_FENCE_MODE=weak

# A node that boots again takes logins before IPoIB is up.
until [[ -e /run/vhca-command ]]; do sleep 0.1; done
IFS= read -r -d '' vhca_workdir </opt/vhca/workdir
cd "$vhca_workdir" || exit
case ${SSH_ORIGINAL_COMMAND-} in
vhca_run | 'vhca_exec '* | 'vhca_own; '*) ;;
*) if [[ -e /opt/vhca/provider ]]; then vhca_log_in; else vhca_export; fi ;;
esac
[[ -v SSH_ORIGINAL_COMMAND ]] || exec /bin/bash --login
eval "$SSH_ORIGINAL_COMMAND"

# shellcheck shell=bash
# Ends the filters, and the holders of the session's output, that the command of `vhca run` has left.
#
# A filter, such as the `tee` of `exec > >(tee log)`, may still have output to pass on. It ends by
# itself once its input closes, so the other processes are ended first, and it gets time.

# In tenths of a second: when the others get SIGTERM and SIGKILL, how long a filter may be idle, and
# how long it may work. Time in which it waits for the host to read the output does not count.
TERM_AT=20 KILL_AT=50 LONGEST_IDLE=100 LONGEST_WORK=600

is_output() {
    [[ $1 -ef /proc/$$/fd/1 || $1 -ef /proc/$$/fd/$stderr ]]
}

holds_output() {
    local file
    for file in "/proc/$1/fd/"*; do
        ! is_output "$file" || return 0
    done
    return 1
}

# A filter reads from a pipe on its standard input, or from a FIFO that it has opened first.
reads_pipe() {
    [[ -p /proc/$1/fd/0 && ! /proc/$1/fd/0 -ef /proc/$$/fd/0 ]] ||
        { [[ -p /proc/$1/fd/3 ]] && ! is_output "/proc/$1/fd/3"; }
}

is_writing_output() {
    local descriptor
    read -r _ descriptor _ <"/proc/$1/syscall" && is_output "/proc/$1/fd/$((descriptor))"
}

# Fills `filters` and `others` with the session's processes and the output's holders, `holders` with
# the latter, and `work` with a mark of the filters' progress.
find_leftovers() {
    local program process stat name counts
    local -a fields
    local -A parents=()
    filters=() others=() holders=() work=
    for program in /proc/[0-9]*/exe; do
        [[ -e $program ]] || continue
        process=${program//[^0-9]/}
        read -r name <"/proc/$process/comm" || continue
        [[ $process != "$$" && $name != sshd-session ]] || continue
        read -r -d '' stat <"/proc/$process/stat"
        read -r -a fields <<<"${stat##*) }"
        if holds_output "$process"; then
            holders+=("$process")
        elif [[ ${fields[3]} != "$$" ]]; then
            continue
        fi
        parents[$process]=${fields[1]}
        if reads_pipe "$process"; then
            filters[process]=$name
            read -r -d '' counts <"/proc/$process/io"
            work+="$process ${fields[*]:11:4} $counts"
        fi
    done
    # What a filter has started, as xargs does, is a part of it.
    for process in "${!parents[@]}"; do
        local ancestor=$process
        while [[ -v parents[$ancestor] && ! -v filters[ancestor] ]]; do
            ancestor=${parents[$ancestor]}
        done
        [[ -v filters[ancestor] ]] || others+=("$process")
    done
}

# $1 is the descriptor of the session's standard error.
end_leftovers() {
    local stderr=$1 work last_work='' process is_stalled has_warned=''
    local -a filters others holders
    local -i now last step elapsed=0 worked=0 idle=0
    last=$((${EPOCHREALTIME/[.,]/} / 100000))
    while find_leftovers && ((${#holders[@]} + ${#filters[@]})); do
        now=$((${EPOCHREALTIME/[.,]/} / 100000))
        step=$((now - last > 0 && now - last < 10 ? now - last : 1))
        last=$now elapsed+=$step is_stalled=
        for process in "${!filters[@]}"; do
            ! is_writing_output "$process" || is_stalled=yes
        done
        [[ -n $is_stalled ]] || worked+=$step idle+=$step
        [[ $work == "$last_work" ]] || idle=0
        last_work=$work

        if ((${#others[@]} && elapsed >= KILL_AT)); then
            kill -KILL "${others[@]}"
        elif ((${#others[@]} && elapsed >= TERM_AT)) && [[ -z $has_warned ]]; then
            kill -TERM "${others[@]}"
            has_warned=yes
        fi
        if ((idle >= LONGEST_IDLE || worked >= LONGEST_WORK)); then
            ((${#filters[@]} == 0)) || echo "vhca: the command has ended, and these processes" \
                "that it left reading a pipe did not, so they were killed: ${filters[*]}" >&"$stderr"
            kill -KILL "${holders[@]}" "${!filters[@]}"
            return
        fi
        sleep 0.1
    done
}

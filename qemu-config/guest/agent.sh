# shellcheck shell=bash
# What a node's process 1 does once it has booted: it answers the host on two serial ports.

exec {port}<>/dev/ttyS1

# The host says nothing during a pause, so reading from it is a sleep that starts no program.
pause() {
    read -r -t 0.02 -u "$port" _ || true
}

# The server of the shared folder names the threads that wait for a lock, after the number of its
# question. Those that have had a signal sleep uninterruptibly, and it must end their waits.
watch_lock_waiters() {
    local -a words
    local thread stat answer
    trap '' HUP INT TERM
    while read -r -a words; do
        answer="interrupted ${words[0]-}:"
        for thread in "${words[@]:1}"; do
            read -r -d '' stat <"/proc/$thread/stat"
            [[ ${stat##*) } != D* ]] || answer+=" $thread"
            stat=
        done
        echo "$answer"
    done <>/dev/ttyS2 >&0 2>/dev/null
}

# Waits until a command succeeds, for at most $1 seconds, and tells the host that the node is alive.
await() {
    local end=$((SECONDS + $1)) told=$SECONDS
    until "${@:2}" || ((SECONDS > end)); do
        pause
        ((told == SECONDS)) || echo '= busy' >&"$port"
        told=$SECONDS
    done
}

has_no_processes() {
    local program
    for program in /proc/[0-9]*/exe; do
        [[ ! -e $program || $program == /proc/1/exe || $program == "/proc/$watcher/exe" ]] || return
    done
}

has_ended() {
    ! kill -0 "$1" 2>/dev/null
}

# The kernel batches these counts on each CPU, so they are gathered first.
has_no_dirty_pages() {
    local counts
    echo 1 >/proc/sys/vm/stat_refresh && read -r -d '' counts </proc/meminfo
    [[ $counts == *Dirty:* && ! $counts =~ (Dirty|Writeback[A-Za-z]*):\ +[1-9] ]]
}

is_written_back() {
    has_ended "$1" || has_no_dirty_pages
}

# Ends every process, and writes back the pages of the shared folder $1 that they have mapped.
finish() {
    stop_opensm
    kill -TERM -1
    kill -CONT -1
    await 5 has_no_processes
    kill -STOP -1
    # A file system of the user's may lie in a file of the shared folder, or on a peer that has gone.
    if [[ -e /sys/module/loop ]]; then
        sync &
        await 60 has_ended $!
    fi
    has_no_dirty_pages && return
    sync --file-system "$1" &
    await 3600 is_written_back $!
}

# Prints the stacks of the first processes that have a verbs device open, as text for the host.
print_stacks() {
    local pid
    find /proc/[0-9]*/fd -lname '/dev/infiniband/uverbs*' 2>/dev/null | cut -d/ -f3 | sort -nu | head -n 16 |
        while read -r pid; do
            echo "$(<"/proc/$pid/comm") (pid $pid)"
            # A thread that sleeps uninterruptibly cannot be traced.
            timeout -s KILL 10 eu-stack --pid "$pid" --source --inlines --module -n 16 2>/dev/null |
                sed -n '/^PID /d; s/^\(#[0-9]*\) *0x[0-9a-f]* */  \1 /; s/^TID \(.*\):/thread \1/; s/^/  /p' | head -n 120 | grep . ||
                echo "  it cannot be traced, and is in the kernel at $(<"/proc/$pid/wchan")"
        done | sed -u 's/^/| /' >&"$port"
}

# cli/src/cluster/node/agent.rs makes the requests. session.sh records the command of `vhca run`.
serve_requests() {
    local request argument session state
    set +eu
    trap - ERR
    umask 0
    : >/run/vhca-command
    umask 022
    watch_lock_waiters {port}>&- &
    watcher=$!
    echo '= ready' >&"$port"
    while :; do
        read -r -u "$port" request argument || sleep 1
        read -r session state </run/vhca-command || state=none
        case $request in
        signal) [[ $state != running ]] || pkill "-$argument" --session "$session" ;;
        stacks) print_stacks & await 30 has_ended $! ;;
        finish) finish "$1" && state=finished ;;
        esac
        echo "= $state" >&"$port"
    done
}

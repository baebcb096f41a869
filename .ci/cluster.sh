#!/usr/bin/env bash
# A real two-node Slurm or Ray cluster on this machine. It needs root.
#
#   cluster.sh start slurm|ray STATE    Start it, with its files in the folder STATE.
#   cluster.sh run STATE COMMAND...     Run a command on its login node.
#   cluster.sh stop STATE               End all of its processes.
#
# It lives in namespaces of its own, so it reaches no network, and nothing of it outlives its first process.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

holder() {  # the first process, unless its id has gone to another
    local pid
    pid=$(cat "$1/holder" 2>/dev/null) && grep -qsF -- "$1" "/proc/$pid/cmdline" && echo "$pid"
}

case "${1:-}" in
start)
    state=$(realpath -m "$3")
    "$0" stop "$state"
    mkdir -p "$state"
    setsid unshare --net --uts --pid --mount-proc --kill-child \
        bash -c 'while :; do sleep 3600 & wait; done' "$state" </dev/null >"$state/holder.log" 2>&1 &
    until pgrep -P $! >"$state/holder"; do kill -0 $! || { cat "$state/holder.log"; exit 1; }; sleep 0.1; done
    : >"$state/environment"
    "$0" run "$state" bash "$here/start-$2.sh" "$state" </dev/null || { "$0" stop "$state"; exit 1; }
    ;;
run)
    state=$(realpath -m "$2")
    pid=$(holder "$state") || { echo "No cluster runs in $state." >&2; exit 1; }
    set -a && . "$state/environment"
    exec nsenter --target "$pid" --net --uts --pid --mount --wd="$PWD" -- "${@:3}"
    ;;
stop)
    state=$(realpath -m "$2")
    if pid=$(holder "$state"); then
        kill -KILL "$pid"
        while [ -e "/proc/$pid" ]; do sleep 0.1; done
    fi
    rm -f "$state/holder"
    ;;
*)
    sed -n '2,8s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac

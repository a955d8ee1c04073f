#!/usr/bin/env bash
# The stand-in for LSF. It needs neither root nor namespaces, since it opens no port.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
case ${1:-} in
check | install) ;;
start)
    mkdir "$2" "$2/bin"
    for name in bsub bjobs bkill blaunch; do ln -s "$here/standin.py" "$2/bin/$name"; done
    ;;
enter)
    state=$(realpath "$2")
    LSF_ENVDIR=$state PATH=$state/bin:$here/../../.venv/bin:$PATH exec "${@:3}"
    ;;
stop)
    [ -L "$2/bin/bsub" ] || { echo "$2 holds no test cluster." >&2; exit 1; }
    for script in "$2"/*.sh; do
        [ ! -e "$script" ] || "$0" enter "$2" bkill "$(basename "$script" .sh)" >/dev/null
    done
    for _ in $(seq 50); do
        grep -qs '"RUN"' "$2"/*.json || break
        sleep 0.2
    done
    rm -r "$2"
    ;;
*) echo "usage: $0 check | install | start FOLDER | stop FOLDER | enter FOLDER COMMAND..." >&2; exit 2 ;;
esac

# Shared by the cluster.sh scripts, each of which defines `install`, `boot`, `ready` and `needs_cgroups`.
#
# A test cluster lives in network, mount, UTS, IPC and PID namespaces of its own, with no route out and all its
# state in one folder. Ending its PID 1 ends all of it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export PATH=$PATH:/usr/sbin:/sbin

usage() {
    echo "usage: $0 check | install | start FOLDER | stop FOLDER | enter FOLDER COMMAND..." >&2
    exit 2
}

apt_install() {
    set -- iproute2 tini "$@"
    [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed)" = $# ] && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

hierarchies() { awk '$3 == "cgroup" {print $2}' /proc/mounts; }

own_cgroup() {
    local path
    path=$(awk -F: -v name="${1##*/}" '$2 == name || $2 == "name=" name {print $3}' /proc/self/cgroup)
    echo "$1${path%/}"
}

# Says why, and fails, if this machine denies what the cluster needs.
check() {
    [ "$(id -u)" = 0 ] || { echo "it needs root"; return 1; }
    unshare --net --mount --uts --ipc --pid --fork --mount-proc true 2>/dev/null ||
        { echo "the kernel denies new namespaces"; return 1; }
    if command -v ip >/dev/null; then
        unshare --net sh -c 'ip link add br0 type bridge && ip link add type veth' 2>/dev/null ||
            { echo "the kernel denies bridges or veth pairs"; return 1; }
    fi
    "$needs_cgroups" || return 0
    [ -w /sys/fs/cgroup/memory/cgroup.procs ] || { echo "there are no writable version 1 cgroups"; return 1; }
    grep -qw overlay /proc/filesystems || { echo "the kernel has no overlay file system"; return 1; }
}

wait_for() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    "$@"
}

join_new_cgroups() {
    local hierarchy parent
    for hierarchy in $(hierarchies); do
        parent=$(own_cgroup "$hierarchy")
        mkdir "$parent/stagerun-$$"
        echo "$parent/stagerun-$$" >>"$state/cgroups"
        if [ -e "$parent/cpuset.cpus" ]; then
            cat "$parent/cpuset.cpus" >"$parent/stagerun-$$/cpuset.cpus"
            cat "$parent/cpuset.mems" >"$parent/stagerun-$$/cpuset.mems"
        fi
        echo "$BASHPID" >"$parent/stagerun-$$/cgroup.procs"
    done
}

mount_cgroups() {
    local mounts hierarchy options
    mounts=$(awk '$3 == "cgroup" {print $2, $4}' /proc/mounts)
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r hierarchy options; do
        mkdir "$hierarchy"
        mount -t cgroup -o "${options/name=/none,name=}" cgroup "$hierarchy"
    done <<<"$mounts"
}

inside() {
    mount -t tmpfs tmpfs /run
    cp -a /etc "$state/etc"
    mount --bind "$state/etc" /etc
    for folder in lib log; do
        mkdir "$state/$folder"
        mount --bind "$state/$folder" "/var/$folder"
    done
    rm -f /etc/resolv.conf && touch /etc/resolv.conf
    hostname head
    printf '127.0.0.1 localhost\n10.77.0.1 head\n' >/etc/hosts
    ip link set lo up
    ip link add cluster type bridge
    ip address add 10.77.0.1/24 dev cluster
    ip link set cluster up
    if "$needs_cgroups"; then
        mount_cgroups
        mount --make-rshared /
    fi
    boot
    touch "$state/booted"
    exec sleep infinity
}

enter() { nsenter --target "$(first_process)" --mount --net --uts --ipc --pid --cgroup --wd="$PWD" "$@"; }

first_process() {
    local outer
    outer=$(cat "$state/pid")
    # The number may have passed to another process since.
    grep -qzFx "$state" "/proc/$outer/cmdline" && pgrep -P "$outer"
}

start() {
    mkdir "$state"
    (
        if "$needs_cgroups"; then join_new_cgroups; fi
        echo "$BASHPID" >"$state/pid"
        exec setsid unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc \
            tini -- "$here/cluster.sh" inside "$state"
    ) </dev/null >"$state/boot.log" 2>&1 &
    while [ ! -e "$state/booted" ] && kill -0 $! 2>/dev/null; do sleep 0.1; done
    [ -e "$state/booted" ] && wait_for enter "$here/cluster.sh" ready "$state" && return
    tail -n 15 "$state/boot.log" "$state"/log/*.log >&2 || true
    stop
    return 1
}

stop() {
    local first cgroup
    if first=$(first_process 2>/dev/null); then
        kill -KILL "$first"
        wait_for test ! -e "/proc/$first"
    fi
    if [ -e "$state/cgroups" ]; then
        while read -r cgroup; do wait_for find "$cgroup" -depth -type d -delete; done <"$state/cgroups"
    fi
    rm -rf "$state"
}

main() {
    case ${1:-} in
    check | install) "$1" ;;
    start | stop | enter | inside | ready)
        [ $# -ge 2 ] || usage
        state=$(realpath -m "$2")
        [ "$1" = start ] || [ -e "$state/pid" ] || { echo "$state holds no test cluster." >&2; exit 1; }
        "$1" "${@:3}"
        ;;
    *) usage ;;
    esac
}

# An image that needs no registry: busybox, bash, and the system's libraries that Python links.
# Python and stagerun themselves are mounted into it when a job runs.
image=localhost:5000/stagerun-test:1
image_root() {
    local root=$state/image python=${PYTHON:-$here/../../.venv/bin/python} modules
    mkdir -p "$root"/{bin,etc,root} && mkdir -m 1777 "$root/tmp"
    cp /bin/busybox /bin/bash "$root/bin"
    chroot "$root" /bin/busybox --install -s /bin
    echo 'root:x:0:0::/root:/bin/sh' >"$root/etc/passwd"
    modules=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("DESTSHARED"))')
    ldd /bin/bash "$python" "$modules"/*.so /usr/lib/*/lib{stdc++.so.6,dl.so.2,pthread.so.0,rt.so.1,util.so.1} |
        grep -oP '\s\K/(usr/)?lib\S+' | cat - <(ls /lib/*/lib{stdc++.so.6,dl.so.2,pthread.so.0,rt.so.1,util.so.1}) |
        sort -u | xargs cp --parents -L -t "$root"
    tar -C "$root" -c .
}

#!/usr/bin/env bash
# A Docker daemon of its own, which holds the test image.
source "$(dirname "$0")/../sandbox.sh"
needs_cgroups=true

install() { apt_install docker.io containerd runc iptables busybox-static; }

docker() { /usr/bin/docker --host unix:///run/docker.sock "$@"; }

boot() {
    rm -f /etc/docker/daemon.json
    dockerd --oom-score-adjust 0 >/var/log/dockerd.log 2>&1 &
    wait_for docker info
    image_root | docker import --change 'ENV PATH=/bin' - "$image"
}

ready() { docker run --rm "$image" true; }

main "$@"

#!/usr/bin/env bash
# A real S3 server, SeaweedFS. The tests run inside its namespaces, from where no cloud can be reached.
source "$(dirname "$0")/../../schedulers/sandbox.sh"
needs_cgroups=false
programs=$here/../../.clusters/seaweedfs

install() {
    apt_install
    [ -x "$programs/bin/weed" ] || micromamba create -y -q -p "$programs" -c conda-forge seaweedfs
}

boot() { "$here/serve.sh" "$state/seaweedfs"; }

ready() { true; }

main "$@"

#!/usr/bin/env bash
# Kubernetes with one node, as plain processes. Inside it, KUBECONFIG is FOLDER/kubeconfig.
source "$(dirname "$0")/../sandbox.sh"
needs_cgroups=true
programs=$here/../../.clusters/kubernetes
export PATH=$programs/bin:$PATH

install() {
    apt_install containerd runc containernetworking-plugins iptables busybox-static openssl
    [ -x "$programs/bin/kubelet" ] ||
        micromamba create -y -q -p "$programs" -c conda-forge kubernetes-{server,node,client}=1.34.3 etcd coredns
}

daemon() { "$@" >"/var/log/$1.log" 2>&1 & }

write_credentials() {
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /O=system:masters/CN=admin \
        -addext subjectAltName=IP:10.77.0.1,DNS:head -keyout key.pem -out cert.pem 2>/dev/null
    kubectl config set-cluster test --server https://10.77.0.1:6443 --certificate-authority cert.pem
    kubectl config set-credentials admin --client-certificate cert.pem --client-key key.pem
    kubectl config set-context test --cluster test --user admin
    kubectl config use-context test
}

start_control_plane() {
    daemon etcd --data-dir /var/lib/etcd --unsafe-no-fsync
    daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 10.77.0.1 \
        --service-cluster-ip-range 10.78.0.0/24 --authorization-mode RBAC \
        --tls-cert-file cert.pem --tls-private-key-file key.pem --client-ca-file cert.pem \
        --kubelet-client-certificate cert.pem --kubelet-client-key key.pem \
        --service-account-issuer https://head --service-account-key-file key.pem \
        --service-account-signing-key-file key.pem
    wait_for kubectl get --raw /readyz
    daemon kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false \
        --service-account-private-key-file key.pem --root-ca-file cert.pem
    daemon kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false
    printf '.:53 {\n bind 10.77.0.1\n kubernetes cluster.local in-addr.arpa {\n kubeconfig %s\n }\n}\n' \
        "$KUBECONFIG" >Corefile
    daemon coredns -conf Corefile
}

# `ctr` imports an image in the format of `docker save`.
import_image() {
    mkdir saved
    image_root >saved/layer.tar
    cat >saved/config.json <<JSON
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Cmd": ["bash", "-c", "trap exit TERM; sleep 9999999 & wait"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <saved/layer.tar | cut -c-64)"]}}
JSON
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$image\"], \"Layers\": [\"layer.tar\"]}]" \
        >saved/manifest.json
    tar -C saved -c manifest.json config.json layer.tar | ctr -n k8s.io images import -
}

start_containerd() {
    mkdir cni
    cat >cni/pods.conflist <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cluster",
 "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.77.0.0/24", "gateway": "10.77.0.1"}]]}}]}
JSON
    cat >containerd.toml <<TOML
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
sandbox_image = "$image"
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$state/cni"}
TOML
    daemon containerd --config containerd.toml
    wait_for test -S /run/containerd/containerd.sock
    import_image
}

start_kubelet() {
    local setting
    # The kubelet insists on these values. It gets private copies, so that the host's kernel keeps its own.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" >"${setting//\//.}"
        mount --bind "${setting//\//.}" "/proc/sys/${setting%=*}"
    done
    cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $state/cert.pem}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
enforceNodeAllocatable: []
makeIPTablesUtilChains: false
maxOpenFiles: 20000
protectKernelDefaults: true
resolvConf: ""
clusterDNS: [10.77.0.1]
clusterDomain: cluster.local
volumePluginDir: /var/lib/kubelet-plugins
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
YAML
    daemon kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip 10.77.0.1
}

boot() {
    cd "$state"
    export KUBECONFIG=$state/kubeconfig
    write_credentials
    start_containerd
    start_control_plane
    start_kubelet
}

ready() {
    export KUBECONFIG=$state/kubeconfig
    kubectl get serviceaccount default && kubectl wait --for condition=Ready --timeout 1s node/head &&
        [ -z "$(kubectl get node head -o 'jsonpath={.spec.taints}')" ]
}

main "$@"

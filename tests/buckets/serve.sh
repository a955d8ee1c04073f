#!/usr/bin/env bash
# Starts SeaweedFS in the background, with its state in FOLDER. It serves S3 at 10.77.0.1:8333, so run this
# inside a test cluster.
set -euo pipefail
weed=$(cd "$(dirname "$0")/../.." && pwd)/.clusters/seaweedfs/bin/weed
mkdir -p "$1/data"
cd "$1"
cat >identities.json <<JSON
{"identities": [
 {"name": "writer", "credentials": [{"accessKey": "writer-id", "secretKey": "writer-secret"}],
  "actions": ["Admin", "Read", "List", "Write"]},
 {"name": "reader", "credentials": [{"accessKey": "reader-id", "secretKey": "reader-secret"}],
  "actions": ["Read", "List"]}]}
JSON
setsid "$weed" server -dir=data -ip=10.77.0.1 -s3 -s3.config=identities.json -s3.port.iceberg=0 \
    -master.volumeSizeLimitMB=1024 -volume.max=100 </dev/null >weed.log 2>&1 &
for _ in $(seq 300); do
    (: </dev/tcp/10.77.0.1/8333) 2>/dev/null && exit
    sleep 0.2
done
tail weed.log >&2
exit 1

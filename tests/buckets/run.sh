#!/usr/bin/env bash
# Runs a command beside a fresh S3 server, with its endpoint and credentials in the environment.
set -euo pipefail
cluster=$(dirname "$0")/cluster.sh
folder=$(mktemp -d)
"$cluster" start "$folder/s3"
trap '"$cluster" stop "$folder/s3"; rmdir "$folder"' EXIT
for name in "${!AWS_@}" "${!GOOGLE_@}"; do unset "$name"; done
export AWS_ENDPOINT_URL=http://10.77.0.1:8333 AWS_ACCESS_KEY_ID=writer-id AWS_SECRET_ACCESS_KEY=writer-secret
export AWS_EC2_METADATA_DISABLED=true AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
"$cluster" enter "$folder/s3" "$@"

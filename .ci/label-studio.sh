#!/usr/bin/env bash
# label-studio.sh ENVIRONMENT COMMAND...: run a command beside a real Label Studio, with no network but loopback.
set -euo pipefail
if [ -z "${OTX_LABEL_STUDIO:-}" ]; then
  OTX_LABEL_STUDIO=http://127.0.0.1:8080 exec unshare --net --map-root-user bash "$0" "$@"
fi
ip link set lo up
export OTX_LABEL_STUDIO_FILES; OTX_LABEL_STUDIO_FILES=$(mktemp -d)
data=$(mktemp -d)
# By default it refuses a backend on loopback, and the webhook that it adds for one.
COLLECT_ANALYTICS=false LATEST_VERSION_CHECK=false SENTRY_DSN= FRONTEND_SENTRY_DSN= \
  ML_BLOCK_LOCAL_IP=false SSRF_PROTECTION_ENABLED=false \
  LOCAL_FILES_SERVING_ENABLED=true LOCAL_FILES_DOCUMENT_ROOT=$OTX_LABEL_STUDIO_FILES \
  LABEL_STUDIO_BASE_DATA_DIR=$data XDG_CONFIG_HOME=$data XDG_DATA_HOME=$data PYTHONPATH= \
  "$1/bin/label-studio" start --no-browser --internal-host 127.0.0.1 --port 8080 --username a@example.com \
  --password only-for-tests --user-token a-token-only-for-tests --enable-legacy-api-token >"$data/log" 2>&1 &
trap 'kill $!; rm -rf "$data" "$OTX_LABEL_STUDIO_FILES"' EXIT
until curl -fs -o /dev/null --noproxy '*' "$OTX_LABEL_STUDIO/health"; do
  kill -0 $! || { cat "$data/log"; exit 1; }
  sleep 1
done
"${@:2}"

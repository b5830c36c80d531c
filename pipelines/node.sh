#!/bin/bash
# Sets up and starts a machine of cluster.yaml or cluster-lab.yaml.
#
#   node.sh install head|worker STORAGE [NAME=VALUE]...
#   node.sh start head|worker
#
# STORAGE has the same path on every machine. Each NAME=VALUE becomes an environment variable.
set -eo pipefail
project=$(dirname "$(dirname "$(realpath "$0")")")
environment=~/.shiftdet-cluster

install() {
  local role=$1 storage=$2 constraints=()
  shift 2
  mkdir -p "$storage"
  # A worker that joins next week must get the head's Ray, not the newest.
  [ "$role" = head ] || constraints=(--constraint "$storage/versions.txt")
  [ -x "$project/.venv/bin/pip" ] || python3 -m venv "$project/.venv"
  "$project/.venv/bin/pip" install --quiet "${constraints[@]}" --editable "$project[cluster]"
  [ "$role" = worker ] || "$project/.venv/bin/pip" freeze --exclude-editable > "$storage/versions.txt"
  {
    printf 'export PATH=%q:$PATH\n' "$project/.venv/bin"
    printf 'export %q\n' RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 "HF_HOME=$storage/huggingface" \
      "SHIFTDET_DATA_ROOT=$storage/data" "SHIFTDET_OUT=$storage/runs/reproduce" "$@"
    # Gloo would use the host name's address, which Ubuntu maps to loopback.
    awk '$2 == "00000000" { print "export GLOO_SOCKET_IFNAME=" $1; exit }' /proc/net/route
  } > "$environment"
  # Ray's commands run in a shell that reads this file.
  grep -qsF "$environment" ~/.bashrc || printf '\n. %q\n' "$environment" >> ~/.bashrc
}

start() {
  . "$environment"
  ulimit -n "$(ulimit -Hn)"
  ray stop
  if [ "$1" = worker ]; then
    ray start --address="$RAY_HEAD_IP:6379"
    return
  fi
  ray start --head --port=6379 --dashboard-host=127.0.0.1 \
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # Only drivers log to MLflow, and they run here, so its server can stay on loopback.
  setsid --fork flock --nonblock ~/.shiftdet-mlflow.lock shiftdet ui \
    > ~/shiftdet-mlflow.log 2>&1 < /dev/null
}

case $1 in
  install) flock 9 && install "${@:2}" ;;  # machines may share a home folder
  start) start "$2" 9>&- ;;
  *) echo "Unknown action $1." >&2 && exit 2 ;;
esac 9> "$project/.install.lock"

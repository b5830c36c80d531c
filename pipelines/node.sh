#!/bin/bash
# Sets up and starts a machine of cluster.yaml or cluster-lab.yaml.
#
#   node.sh install head|worker STORAGE [NAME=VALUE]...
#   node.sh start head|worker
#
# STORAGE has the same path on every machine. Each NAME=VALUE becomes an environment variable.
# The machines may share a home folder, so a worker changes nothing that the head relies on.
set -eo pipefail
project=$(dirname "$(dirname "$(realpath "$0")")")
role=$2
for_shells=~/.shiftdet-cluster
environment=$for_shells
[ "$role" = head ] || environment=$for_shells-worker

install_packages() {
  local versions=$1/versions.txt pip=$project/.venv/bin/pip installed=$project/.venv/installed
  local python=python$(< "$project/.python-version")
  [ -x "$pip" ] && [ -x "$project/.venv/bin/$python" ] || "$python" -m venv --clear "$project/.venv"
  if [ "$role" = head ]; then
    "$pip" install --quiet --editable "$project[cluster]"
    "$pip" freeze --exclude-editable > "$versions"
  elif ! cat "$versions" "$project/pyproject.toml" | cmp -s - "$installed"; then
    # A worker that joins next week must get the head's Ray, not the newest.
    "$pip" install --quiet --constraint "$versions" --editable "$project[cluster]"
  fi
  cat "$versions" "$project/pyproject.toml" > "$installed"
}

install() {
  local storage=$1
  shift
  mkdir -p "$storage"
  install_packages "$storage"
  {
    printf 'export PATH=%q:$PATH\n' "$project/.venv/bin"
    # Gloo would use the host name's address, which Ubuntu maps to loopback. Each machine looks up
    # its own interface as it reads this.
    echo 'eval "$(awk '\''$2 == "00000000" { print "export GLOO_SOCKET_IFNAME=" $1; exit }'\'' /proc/net/route)"'
    printf 'export %q\n' RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 "HF_HOME=$storage/huggingface" \
      "SHIFTDET_DATA_ROOT=$storage/data" "SHIFTDET_OUT=$storage/runs/reproduce" "$@"
  } > "$environment.new"
  mv "$environment.new" "$environment"
  [ -e "$for_shells" ] || ln -sf "$environment" "$for_shells"
  # Ray's commands run in a shell that reads this file.
  grep -qsF "$for_shells" ~/.bashrc || printf '\n. %q\n' "$for_shells" >> ~/.bashrc
}

start() {
  . "$environment"
  ulimit -n "$(ulimit -Hn)"
  ray stop
  if [ "$role" = worker ]; then
    ray start --address="$RAY_HEAD_IP:6379"
    return
  fi
  # `ray up` asks for autoscaler v2, which counts the head as a worker and so starts one too few.
  RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1 \
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # Only drivers log to MLflow, and they run here, so its server can stay on loopback.
  setsid --fork flock --nonblock ~/.shiftdet-mlflow.lock shiftdet ui \
    > ~/shiftdet-mlflow.log 2>&1 < /dev/null
}

case $1 in
  install) flock 9 && install "${@:3}" ;;
  start) start 9>&- ;;
  *) echo "Unknown action $1." >&2 && exit 2 ;;
esac 9> "$project/.install.lock"

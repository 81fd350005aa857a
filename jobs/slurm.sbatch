#!/bin/bash
# Runs a job on one or several nodes, and resumes it after a requeue. Submit it with Redraft's environment active:
#
#   sbatch --nodes=2 --gpus-per-node=4 --cpus-per-task=16 --mem=128G --time=4:00:00 jobs/slurm.sbatch job.yaml
#
# What follows the script's name goes to `redraft run`. docs/cluster.md has the rest.
#
#SBATCH --job-name=redraft
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail

# A run whose shards take longer than the time limit would otherwise come back for ever.
max_requeues=${REDRAFT_MAX_REQUEUES:-10}
join_seconds=300
on_every_node=(srun --ntasks="${SLURM_JOB_NUM_NODES:-}" --ntasks-per-node=1 --cpu-bind=none --export=ALL)

main() {
    check_arguments "$@"
    trap requeue USR1
    trap 'exit 1' TERM
    make_scratch
    # Nothing is taken over from another Ray, whether of the submitting shell or of an earlier attempt.
    unset RAY_ADDRESS RAY_AUTH_TOKEN_PATH
    RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

    if ((SLURM_JOB_NUM_NODES == 1)); then
        use_granted_resources
        run_driver "$@" # it starts its own Ray, on loopback
    else
        start_head
        start_nodes
        run_driver "$@" --address "$address"
    fi
}

check_arguments() {
    [[ -n ${SLURM_JOB_ID:-} ]] || fail 2 "This script needs an allocation. Submit it with sbatch."
    (($#)) || fail 2 "Name a job file after the script, as in: sbatch jobs/slurm.sbatch job.yaml"
    command -v redraft >/dev/null || fail 2 "redraft isn't on PATH. Activate its environment before you call sbatch."
    local argument
    for argument; do
        case $argument in
        --restart) fail 2 "--restart would discard the results again at each requeue. Use a new output folder." ;;
        --address | --address=*) fail 2 "This script starts its own Ray cluster. Leave out --address." ;;
        esac
    done
}

# Slurm sends USR1 shortly before the time limit. A requeue then ends this attempt with SIGTERM.
requeue() {
    if ((${SLURM_RESTART_COUNT:-0} >= max_requeues)); then
        echo "The time limit is near, and the job has used its $max_requeues requeues. Submit it again to resume." >&2
    else
        echo "The time limit is near. Asking Slurm to requeue the job." >&2
        scontrol requeue "$SLURM_JOB_ID" || true # if Slurm refuses, the run goes on until the limit
    fi
}

# Returns the status of `redraft run`.
run_driver() {
    redraft run "$@" &
    local driver=$!
    # The driver gives up its lease on the output folder when it stops, so it gets the time to.
    trap 'kill "$driver" 2>/dev/null || true' TERM
    while kill -0 "$driver" 2>/dev/null; do
        wait "$driver" || true # a signal ends the wait early
    done
    wait "$driver"
}

# Ray would count the whole node's CPUs, GPUs and memory, other jobs' too.
use_granted_resources() {
    local cpus=$SLURM_CPUS_ON_NODE gpus=() memory=""
    [[ ${CUDA_VISIBLE_DEVICES:-} == NoDevFiles ]] || IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"
    local megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpus))}
    ((megabytes == 0)) || memory=", \"memory\": $((megabytes << 20))"
    export RAY_OVERRIDE_RESOURCES="{\"CPU\": $cpus, \"GPU\": ${#gpus[@]}$memory}"
    echo "$SLURMD_NODENAME: $cpus CPUs, ${#gpus[@]} GPUs" >&2
}

# The head holds no workers, so that its HOME needn't be the user's. Sets `address`.
start_head() {
    # A host name may resolve to loopback on its own node, so another node tells where it sees this one.
    local ip port
    ip=$("${on_every_node[@]}" --label printenv SLURM_LAUNCH_NODE_IPADDR | sed -n 's/^ *1: //p' | tail -n 1)
    # Ray's client server can't be turned off, and won't pick its own port.
    port=$(python3 -c 'import socket, sys; print(socket.create_server((sys.argv[1], 0)).getsockname()[1])' "$ip")
    # A head asks cloud metadata addresses where it runs, unless its HOME holds this file. With usage statistics off
    # it still sends one report, so that goes nowhere.
    echo '{}' >"$scratch/ray_bootstrap_config.yaml"
    local user_packages=${PYTHONUSERBASE:-$HOME/.local}
    HOME=$scratch PYTHONUSERBASE=$user_packages RAY_OVERRIDE_RESOURCES='{"CPU": 0, "GPU": 0}' \
        RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ DASHBOARD_METRIC_PORT=0 \
        start_ray --head --node-ip-address="$ip" --port=0 --ray-client-server-port="$port" \
        --include-dashboard=false --no-monitor
    address=$(<"$scratch/ray_current_cluster")
}

# Waits for all of them, since the driver sizes its workers and shards by the nodes that it finds.
start_nodes() {
    local reports=$scratch/nodes deadline=$((SECONDS + join_seconds))
    : >"$reports"
    mkfifo "$scratch/input"
    # Only the first node has a copy of this script, so the others are sent its functions.
    "${on_every_node[@]}" bash -c "$(declare -f); serve_node '$address'" <"$scratch/input" >>"$reports" &
    step=$!
    exec 3>"$scratch/input"
    trap 'stop_nodes; clean_up' EXIT
    until (($(grep -cx joined "$reports") == SLURM_JOB_NUM_NODES)); do
        if grep -qx ended "$reports" || ! kill -0 "$step" 2>/dev/null || ((SECONDS > deadline)); then
            fail 1 "Not every node has joined Ray at $address. The nodes must reach each other on all TCP ports."
        fi
        sleep 0.2
    done
}

# A signal would make srun kill the nodes before they have cleaned up, so this closes their input instead.
stop_nodes() {
    trap '' TERM USR1
    exec 3>&-
    local deadline=$((SECONDS + 20))
    while kill -0 "$step" 2>/dev/null && ((SECONDS < deadline)); do
        sleep 0.2
    done
}

# Runs on every node until its input ends, and reports to `start_nodes` on standard output.
serve_node() {
    set -euo pipefail
    trap 'exit 0' TERM
    make_scratch
    trap 'echo ended; clean_up' EXIT
    use_granted_resources
    start_ray --address="$1"
    echo joined
    read -r || true
}

# Returns once the node is up. The system picks every port, so that jobs can share a node.
start_ray() {
    ray start --block --temp-dir="$scratch" --object-store-memory=$((100 << 20)) \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "$@" >"$scratch/log" 2>&1 &
    until [[ -s $scratch/ray_current_cluster ]]; do
        kill -0 $! 2>/dev/null || fail 1 "Ray didn't start on $SLURMD_NODENAME:"$'\n'"$(tail -n 20 "$scratch/log")"
        sleep 0.2
    done
}

# Ray's sockets and logs. TMPDIR won't do: it is often shared, or too long for a socket's path.
make_scratch() {
    scratch=$(mktemp -d "${REDRAFT_SCRATCH:-/tmp}/redraft-XXXXXX")
    export RAY_TMPDIR=$scratch
    trap clean_up EXIT
}

# Ends only this shell's own children, and Ray's processes die with them. `ray stop` would also end the user's other
# jobs on the node, and `ray start` can hang if it gets a SIGTERM from here on top of Slurm's.
clean_up() {
    trap '' TERM USR1
    local child
    for child in $(jobs -pr); do
        kill -KILL "$child" || true
        wait "$child" || true
    done 2>/dev/null
    rm -rf "$scratch" || true # the job's status stands
}

fail() {
    echo "Error: $2" >&2
    exit "$1"
}

main "$@"

#!/bin/bash
# sbatch [site flags] launch/train.sbatch [training options]
#
# Trains on every GPU of every node of the job, and requeues itself until the run is finished. See docs/clusters.md.
#
#SBATCH --job-name=imago
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -u

python=${IMAGO_PYTHON:-python3}
seconds_to_save=${IMAGO_SECONDS_TO_SAVE:-120}
most_idle_attempts=3

# The warning comes to this script alone, because it would kill the launchers. The trainer sees the file.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
warned_at=
terminated=
trap 'warned_at=$SECONDS; touch "$scratch/stop"' USR1
trap 'terminated=1; touch "$scratch/stop"' TERM

read_status() {
    local status line
    local fields='import json, sys; print("{state} {saved_step} {trial:d} {folder}".format(**json.load(sys.stdin)))'
    status=$("$python" -m trainer.cli status --json "${options[@]}") || exit 1
    line=$("$python" -c "$fields" <<<"$status") || exit 1
    read -r state saved_step is_trial folder <<<"$line"
}

# In a job array, %a stands for the task's number, and sweep=a,b,c for that entry of the list.
options=("$@")
job_id=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    task=$SLURM_ARRAY_TASK_ID
    job_id=${SLURM_ARRAY_JOB_ID}_$task # one task's own id is the array's, which to scontrol means every task
    options=()
    for option in "$@"; do
        if [[ $option == sweep=* ]]; then
            IFS=, read -ra entries <<<"${option#sweep=}"
            option=${entries[task]:?the list in $option has no entry $task (they count from 0)}
        fi
        options+=("${option//%a/$task}")
    done
    [[ "${options[*]}" == "$*" ]] && options=(--seed "$task" "$@") # with nothing else to vary
    read_status
    options+=(--out "$folder/task-$task")
fi
read_status
first_step=$saved_step

# Runs on each node, which counts its own GPUs. Its arguments are the launcher's.
start_node() {
    local count='import torch; print(torch.cuda.device_count())' nodes=$SLURM_JOB_NUM_NODES
    local ranks=${IMAGO_RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-$("$python" -c "$count" | tail -n 1)}}
    if [[ $ranks == 0 && -z $job_has_gpus ]]; then
        echo "$SLURMD_NODENAME has no GPU, so it runs one CPU rank." >&2
        ranks=1
    elif ! [[ $ranks =~ ^[1-9][0-9]*$ ]]; then
        echo "error: cannot count any GPU on $SLURMD_NODENAME; pass --gpus-per-node, or set IMAGO_RANKS_PER_NODE" >&2
        exit 1
    fi
    # Accelerate divides the processes by the machines. The true total is found when the nodes meet.
    ((nodes * ranks > 1)) && set -- --multi_gpu "$@"
    exec "$python" -m accelerate.commands.launch --quiet --machine_rank "$SLURM_NODEID" \
        --num_machines "$nodes" --num_processes $((nodes * ranks)) "$@"
}
job_has_gpus=${SLURM_JOB_GPUS:+yes}
[[ ${SLURM_GPUS:-}${SLURM_GPUS_PER_NODE:-}${SLURM_GPUS_ON_NODE:-} =~ [1-9] ]] && job_has_gpus=yes
unset SLURM_GPUS_ON_NODE # the first node's, which a node that is told no count of its own would inherit

# This script runs on the first node, so a port that is free here is free for the rendezvous.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')
port=$("$python" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
config=$("$python" -c 'import trainer; print(trainer.__path__[0])')/launch_files/job_config.yaml
srun --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 --kill-on-bad-exit \
    ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} \
    bash -c "$(declare -p python job_has_gpus; declare -f start_node); start_node \"\$@\"" - \
    --config_file "$config" --rdzv_backend static --main_process_ip "$address" --main_process_port "$port" \
    -m trainer.train "${options[@]}" --stop.file "$scratch/stop" &
job=$!

# A trial saves nothing, so there is nothing to requeue it for.
if ((is_trial)); then
    while kill -0 "$job" 2>/dev/null; do sleep 0.5; done
    wait "$job"
    exit
fi

# A trainer that is still preparing data cannot answer the warning, and has nothing to lose by being requeued.
is_overdue() { [[ -n $warned_at ]] && ((SECONDS - warned_at > seconds_to_save)); }
while kill -0 "$job" 2>/dev/null && ! is_overdue; do sleep 0.5; done
exit_code=0
is_overdue || wait "$job" || exit_code=$?

read_status
[[ $state == finished && $exit_code == 0 ]] && ! is_overdue && exit 0
if scontrol show job "$job_id" | grep -q 'PreemptTime=[0-9]'; then
    : # Preempted. Ranks can die of that in any order, so what they recorded is no sign of a real failure.
elif [[ -n $terminated || -z $warned_at || $exit_code != 0 ]]; then
    exit "$exit_code" # scancel, a stop that the user asked for, or a failure
elif [[ $saved_step == "$first_step" ]]; then
    mkdir -p "$folder" && echo "$SLURM_JOB_ID $saved_step" >>"$folder/.idle-attempts"
    if (($(grep -cx "$SLURM_JOB_ID $saved_step" "$folder/.idle-attempts") >= most_idle_attempts)); then
        echo "error: $most_idle_attempts attempts in a row ended before their first step; ask for a longer --time" >&2
        exit 1
    fi
fi
echo "Requeueing at step $saved_step."
scontrol requeue "$job_id"

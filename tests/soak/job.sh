# usage: job.sh SECONDS. It runs in the folder that all jobs share, and checks two invariants with file locks,
# which the kernel drops exactly when a run's last process has gone.
task=$GPUYARD_JOB_ID.$GPUYARD_TASK_ID run=$GPUYARD_RESTART_COUNT rank=${NODE_RANK:-0}
violated() { echo "$*" >> violations; }

exec 3> "runs/$task.$run.$rank"
./flock exclusive 3 || violated "run $run of task $task was started twice"
for other in runs/"$task".*; do
  case $other in "runs/$task.$run."*) continue ;; esac
  ./flock shared 4 4< "$other" || violated "task $task runs twice at once: run $run, and $other"
done

# In a pod, only the container runtime knows which card it has put there. A gang's members inherit their
# master's variables, so this one is read from the container's first process.
[ -z "$STAND_IN_GPU" ] || STAND_IN_GPU=$(tr '\0' '\n' < /proc/1/environ | sed -n 's/^STAND_IN_GPU=//p')
descriptor=5
for card in $(echo "${STAND_IN_GPU:-$GPUYARD_GPUS}" | tr , ' '); do
  eval "exec $descriptor>> cards/$HOSTNAME.$card"
  ./flock exclusive $descriptor || violated "task $task got $card on $HOSTNAME, which another task has"
  descriptor=$((descriptor + 1))
done
[ $descriptor -gt 5 ] || violated "task $task has no card"

[ "$rank" != 0 ] || echo "$task" >> started
# A line in this pipe makes the task fail, as a program does when its card dies.
read -r -t "$1" _ <> "crashes/$HOSTNAME.$card" && exit 42
[ "$rank" != 0 ] || echo "$task" >> finished

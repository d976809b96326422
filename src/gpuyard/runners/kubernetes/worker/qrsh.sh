#!/bin/sh
# `qrsh -inherit HOST COMMAND` in a pod. The request and the answer are files, which the server carries.
# shellcheck source=src/gpuyard/runners/kubernetes/worker/worker.sh
. /gpuyard-kit/worker

case " $* " in *" -inherit "*) ;; *) exec /bin/sh /gpuyard-kit/client qrsh "$@" ;; esac

is_inherited='' is_member=0
while case $1 in -*) true ;; *) false ;; esac do
  case $1 in
    -inherit) is_inherited=yes ;;
    -member) is_member=1 ;;
    -V | -nostdin | -noshell | -verbose | -cwd) ;;
    *) echo "qrsh: $1 is not an option in a pod" >&2; exit 1 ;;
  esac
  shift
done
if [ -z "$is_inherited" ] || [ $# -lt 2 ]; then
  echo "qrsh: -inherit takes a host and a command" >&2
  exit 1
fi

wanted=$1 target=''
shift
[ "$wanted" != localhost ] || exec /bin/sh -c "$*"
while read -r address _ instance _; do
  node=${instance#*@}
  case $wanted in "$address" | "$node" | "${node%%.*}") target=$node ;; esac
done < $S/pe_hostfile
if [ -z "$target" ]; then
  echo "qrsh: job $GPUYARD_JOB_ID has no slots on $wanted; see \$PE_HOSTFILE" >&2
  exit 1
fi
[ "$target" != "$GPUYARD_NODE" ] || exec /bin/sh -c "$*"

copy() {
  if command -v cat > /dev/null; then
    cat
  else
    while IFS= read -r line; do printf '%s\n' "$line"; done
    printf %s "$line"
  fi
}

trap '' USR1 USR2
# The server signals a member itself. What it prints until it has ended still has to pass here.
[ $is_member = 0 ] || trap_all ''
# The pipe, opened again for writing too, is something to wait on.
true | {
  exec 3<> /proc/self/fd/0
  printf gpuyard-qrsh > /proc/self/comm
  read -r pid _ < /proc/self/stat
  read -r now _ < /proc/uptime
  call=$S/call.$pid-$now
  (
    # The other pod has GPUs of its own.
    unset NVIDIA_VISIBLE_DEVICES AMD_VISIBLE_DEVICES GPUYARD_GPU_ADDRESSES
    export GPUYARD_CALL="$*" GPUYARD_CALL_FOLDER="$PWD"
    export -p
  ) > "$call.request"
  true > "$call.stdout"
  true > "$call.stderr"
  exec 5< "$call.stdout" 6< "$call.stderr"
  echo 0 0 > "$call.offsets"
  echo "$is_member $target" > "$call.to"
  tell calls
  status=
  while [ -z "$status" ]; do
    read -r _ <&3
    if [ -s "$call.status" ]; then read -r status < "$call.status"; fi
    copy <&5
    copy <&6 >&2
  done
  exit "$status"
}

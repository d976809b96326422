# shellcheck shell=sh
# The functions that the server calls in a pod. It sends this file at the start of each session.
# They need only a shell, and use head, tail, rm and setsid if they can.
# shellcheck source=src/gpuyard/runners/kubernetes/worker/worker.sh
. /gpuyard-kit/worker

# TERM. That is 0 unless servers take turns, and then a pod that has seen a later one refuses this one.
control() {
  printf gpuyard-control > /proc/self/comm
  if [ "${1:-0}" -gt 0 ]; then
    true > "$S/term.$1"
    for file in "$S"/term.*; do [ "${file##*.}" -le "$1" ] 2> /dev/null || [ ! -e "$file" ] || exit 1; done
  fi
  # What an earlier session was still to do must not happen after this one has looked.
  for process in /proc/[0-9]*; do
    if [ "$process" != /proc/$$ ] && is_named "${process#/proc/}" gpuyard-control; then kill -s KILL "${process#/proc/}"; fi
  done
  LC_ALL=C
  [ ! -e $S/relay.wanted ] || echo client >&2
}

given() {
  nonce=- began=0
  if [ -s $S/given ]; then read -r nonce began < $S/given; fi
  read -r now _ < /proc/uptime
}

# NONCE SCRIPT. Gives the worker a task. A repeated call does no harm.
give() {
  given
  if [ "$nonce" != "$1" ]; then
    printf %s "$2" > $S/task && true > $S/result && true > $S/stdout && true > $S/stderr && echo "$1 $now" > $S/given
  fi
  echo run > /proc/1/fd/0
}

# Prints two lines: the task that was last given, when, and the time now; and its result, if it has ended.
report() {
  given
  echo "$nonce $began $now"
  if [ -s $S/result ]; then IFS= read -r line < $S/result; printf %s "$line"; fi
}

# NONCE SIGNAL [CAUSE WHY]. Signals all processes of the task. Only the first cause is recorded.
signal() {
  if [ -s $S/result ]; then read -r about _ < $S/result; [ "$about" != "$1" ] || return 0; fi
  if [ $# -gt 2 ]; then
    read -r about _ < $S/cause
    [ "$about" = "$1" ] || printf '%s\n' "$1 $3 $4" > $S/cause
    case $2 in TERM | USR2) echo "$1" > $S/grace ;; esac
  fi
  kill -s "$2" -- -1 2> /dev/null || kill -"$2" -1 2> /dev/null
  [ $# -le 2 ] || kill -CONT -1 2> /dev/null
}

# NONCE NUMBER. Signals the task's processes that catch the signal, or all of them if none does.
signal_handlers() {
  handlers=
  for process in /proc/[0-9]*; do
    while read -r key value; do
      case $key$value in
        Name:gpuyard-* | Pid:1) break ;;
        # The mask has 64 bits, which is one more than a shell's numbers.
        SigCgt:*)
          if [ "$2" -gt 32 ]; then mask=${value%????????}; else mask=${value#????????}; fi
          [ $((0x$mask >> ($2 - 1) % 32 & 1)) = 0 ] || handlers="$handlers ${process#/proc/}"
          ;;
      esac
    done < "$process/status"
  done 2> /dev/null
  [ "$handlers" ] || signal "$1" "$2"
  for pid in $handlers; do kill -s "$2" "$pid" 2> /dev/null; done
}

# SIGNAL. Signals the task's first process.
signal_shell() {
  if [ -s $S/shell ] && [ ! -s $S/result ] && read -r pid < $S/shell; then kill -s "$1" "$pid" 2> /dev/null; fi
}

leave() { echo leave > /proc/1/fd/0; }

# FILE OFFSET MOST. Prints a line with the offset at which the data begins, and then the data.
pull() {
  [ -s "$S/$1" ] || return 0
  if command -v tail > /dev/null && command -v head > /dev/null; then
    echo "$2"
    tail -c +$(($2 + 1)) "$S/$1" 2> /dev/null | head -c "$3"
    return
  fi
  # The shell alone drops NUL bytes.
  at=0 end='
' is_begun=
  while [ "$end" ] && [ $at -lt $(($2 + $3)) ]; do
    IFS= read -r line || end=
    next=$((at + ${#line} + ${#end}))
    if [ $next -gt "$2" ]; then
      [ $is_begun ] || echo $at
      is_begun=yes
      printf %s "$line$end"
    fi
    at=$next
  done < "$S/$1"
}

# A call is a command that `qrsh -inherit` wants run on another member. Lists those without an answer.
calls() {
  for file in "$S"/call.*.to; do
    if [ -s "$file" ] && [ ! -s "${file%.to}.status" ]; then
      read -r line < "$file"
      read -r offsets < "${file%.to}.offsets"
      file=${file#"$S"/call.}
      echo "${file%.to} $offsets $line"
    fi
  done
}

# NAME SCRIPT. Starts a command unless it has been started, and prints its status once it has ended.
# Its files are NAME.task, .stdout, .stderr, .status, .session, and .step if it is one.
launch() {
  if [ ! -e "$S/$1.task" ] && printf %s "$2" > "$S/$1.task"; then
    # The command of a shell's `&` would ignore INT, so it runs in the foreground of a shell that is killed.
    # shellcheck disable=SC2016
    $(command -v setsid) /bin/sh -c '. /gpuyard-kit/worker
      (
        printf gpuyard-rank > /proc/self/comm
        trap : HUP INT TERM USR1 USR2; trap_all :
        echo $$ > "$S/$1.session"
        kill -s KILL $$
        (GPUYARD_COMMAND=$1 exec /bin/sh "$S/$1.task" >> "$S/$1.stdout" 2>> "$S/$1.stderr")
        echo $? > "$S/$1.status"
        tell calls
      ); exit' sh "$1"
  fi < /dev/null > /dev/null 2>&1
  status_of "$1"
}

# NAME. Prints the status of a command that has ended, and `unknown` if there is no such command.
status_of() {
  [ -e "$S/$1.task" ] || printf unknown
  if [ -s "$S/$1.status" ]; then read -r line < "$S/$1.status"; printf %s "$line"; fi
}

# NAME SIGNAL. Signals the processes in a command's session, and those that have left it with its variable.
signal_command() {
  session=-
  if [ -s "$S/$1.session" ]; then read -r session < "$S/$1.session"; fi
  for process in /proc/[0-9]*; do
    { read -r stat < "$process/stat"; } 2> /dev/null || continue
    case $stat in *" (gpuyard-"*) continue ;; esac
    rest=${stat##*) }
    rest=${rest#* * * }
    if [ "${rest%% *}" = "$session" ] || has_variable "$process" "GPUYARD_COMMAND=$1"; then
      kill -s "$2" "${process#/proc/}" 2> /dev/null
    fi
  done
}

has_variable() {
  line=
  while IFS= read -r line || [ "$line" ]; do
    case $line in *"$2"*) return ;; esac
  done < "$1/environ"
  return 1
} 2> /dev/null

# NAME. Kills what is left of a command, and deletes its files.
forget_command() {
  if [ -s "$S/$1.input.feeder" ] && read -r _ feeder < "$S/$1.input.feeder"; then
    if is_named "$feeder" gpuyard-feeder; then kill -s KILL "$feeder"; fi
  fi
  rm -f "$S/$1".* 2> /dev/null || echo 0 > "$S/$1.status"
}

# NONCE. Prints the name and the number of each of the task's steps that has not ended.
steps() {
  for file in "$S"/*.step; do
    if [ -s "$file" ] && [ ! -s "${file%.step}.status" ] && read -r about step < "$file"; then
      file=${file#"$S"/}
      [ "$about" != "$1" ] || echo "${file%.step} $step"
    fi
  done
}

# NONCE SIGNAL.
signal_steps() {
  for each in $(steps "$1"); do
    case $each in command.*) signal_command "$each" "$2" ;; esac
  done
}

# CALL OFFSETS STDOUT STDERR STATUS. Passes output to a waiting `qrsh`. The streams are formats for printf.
# shellcheck disable=SC2059
answer() {
  printf "$3" >> "$S/call.$1.stdout"
  printf "$4" >> "$S/call.$1.stderr"
  echo "$2" > "$S/call.$1.offsets"
  printf %s "$5" > "$S/call.$1.status"
  if is_named "${1%-*}" gpuyard-qrsh; then echo > "/proc/${1%-*}/fd/3"; fi
}

# NAME NONCE. Prints how much input was given and whether more fits, or nothing before `open_input` has run.
input_state() {
  [ -s "$S/$1.feeder" ] && read -r about feeder < "$S/$1.feeder" && [ "$about" = "$2" ] || return 0
  read -r offset state < "$S/$1.given"
  read -r passed < "$S/$1.passed"
  if [ "$offset" = "$passed" ]; then echo "$offset ${state:-ready}"; else echo "$offset ${state:-busy}"; fi
}

# NAME OFFSET COMMAND. Hands the feeder a chunk that ends at the offset.
put_input() {
  read -r _ feeder < "$S/$1.feeder"
  printf %s "$3" > "$S/$1.chunk" && echo "$2" > "$S/$1.given" && echo "$2" > "/proc/$feeder/fd/4" && echo ok
}

end_input() {
  read -r _ feeder < "$S/$1.feeder"
  read -r offset _ < "$S/$1.given"
  echo end > "/proc/$feeder/fd/4" && echo "$offset ended" > "$S/$1.given"
}

# NAME. Prints the processes that wait for input. One that has children more likely waits for their output.
input_reader() {
  read -r _ feeder < "$S/$1.feeder"
  for process in /proc/[0-9]*; do
    # shellcheck disable=SC3013
    [ "$process/fd/0" -ef "/proc/$feeder/fd/3" ] || continue
    waits_in='' children=''
    { read -r waits_in < "$process/wchan"; read -r children < "$process/task/${process#/proc/}/children"; } 2> /dev/null
    case $waits_in$children in *pipe_read | pipe_wait) echo "$process" ;; esac
  done
}

# PROGRAM... Prints those that the image lacks.
lacking() {
  for each; do command -v "$each" > /dev/null || echo "$each"; done
}

# PATTERN... Lists the current folder without the paths that match. Each record ends with //, which no path
# holds. If the image lacks the programs for this, it prints the names at the top, and fails.
list_folder() {
  is_empty=yes
  for file in ./* ./.[!.]* ./..?*; do
    if [ -e "$file" ] || [ -h "$file" ]; then is_empty=''; break; fi
  done
  [ -z "$is_empty" ] || return 0
  [ -z "$(lacking find stat tar)" ] || { echo ./*; return 1; }
  for pattern; do set -- "$@" -path "$pattern" -prune -o; shift; done
  find . -xdev -mindepth 1 "$@" -exec stat -c '%f|%s|%Y|%z|%n//' {} + 2> /dev/null || true
}

# PATTERN... Notes the current folder, and what is in it before the task.
watch_folder() {
  printf '%s\n' "$PWD" > $S/folder.path
  list_folder "$@" > $S/folder.before
}

# PATTERN... Lists the folder again, and prints `listed`, or `unlisted` if it has files that can't be listed.
review_folder() (
  [ -s $S/folder.path ] && IFS= read -r folder < $S/folder.path && cd "$folder" 2> /dev/null || exit 0
  if list_folder "$@" > $S/folder.after; then
    [ ! -s $S/folder.after ] || echo listed
  else
    read -r before < $S/folder.before
    read -r after < $S/folder.after
    [ "$before" = "$after" ] || echo unlisted
  fi
)

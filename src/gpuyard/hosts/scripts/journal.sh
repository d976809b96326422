# shellcheck shell=sh
# The journal has a folder for each step: step.json, `done` once it has ended well, and under files/
# the path, the earlier content and the checksum of the new content of each file that it replaced.
STATE=/var/lib/gpuyard

checksum() { if [ -e "$1" ]; then sha256sum < "$1" | cut -d' ' -f1; else echo absent; fi; }
tell() { printf '%s\n' "$*" >&3; }

# The end of a log, without colours and other control characters.
last_lines() { tail -n 12 "$1" | sed 's/\x1b\[[0-9;]*[a-zA-Z]//g' | tr -cd '[:print:]\n' | cut -c 1-400; }

# locked FUNCTION ON_FAILURE
# A step outlives a lost connection and Ctrl-C: a package manager that is cut off leaves a mess.
locked() {
  trap '' HUP INT
  umask 022
  cd /
  mkdir -p "$STATE/journal" /run/gpuyard
  (umask 077; : >> "$STATE/lock"; : >> "$STATE/last-step.log")
  exec 3>&1 9> "$STATE/lock"
  flock -w 3600 9 || fail "another gpuyard has been changing this host for an hour; look at what it runs"
  (set -eu; "$1") < /dev/null > "$STATE/last-step.log" 2>&1 9>&-
  # shellcheck disable=SC2181
  [ $? != 0 ] || return 0
  last_lines "$STATE/last-step.log"
  (set -eu; "$2") < /dev/null >> "$STATE/last-step.log" 2>&1 9>&- || echo "Rolling back failed too."
  exit 1
}

last_entry() {
  entry=$STATE/journal/000000
  for folder in "$STATE"/journal/[0-9]*; do
    if [ -d "$folder" ]; then entry=$folder; fi
  done
}

# begin_step KEY JSON. A step that was interrupted continues in its own entry, which has the backups.
begin_step() {
  is_begun "$1" || entry=$STATE/journal/$(printf %06d $((1${entry##*/} - 999999)))
  mkdir -p "$entry/files"
  chmod 700 "$entry/files"
  printf '%s\n' "$1" > "$entry/key"
  printf '%s\n' "$2" > "$entry/.step.json"
  sync "$entry/.step.json"
  mv "$entry/.step.json" "$entry/step.json"
}

# is_begun KEY: whether the last entry is this step's, and has not ended.
is_begun() {
  last_entry
  [ ! -e "$entry/done" ] && [ "$(cat "$entry/key" 2> /dev/null)" = "$1" ]
}

end_step() {
  : > "$entry/done"
  sync -f "$entry"
}

# replace PATH MODE SOURCE. With no SOURCE, the file is removed. A file that exists keeps its owner and mode.
replace() {
  path=$(readlink -m "$1")
  record=$entry/files/$(printf %s "$path" | sha256sum | cut -c 1-16)
  if [ ! -e "$record/path" ]; then
    rm -rf "$record"
    mkdir "$record"
    if [ -e "$path" ]; then cp -a "$path" "$record/old"; fi
    if [ ! -d "${path%/*}" ]; then : > "$record/made-folder"; fi
    printf %s "$path" > "$record/path"
  fi
  checksum "${3:-/nonexistent}" > "$record/new"
  sync -f "$record"
  if [ -z "${3:-}" ]; then rm -f "$path"; return; fi
  mkdir -p "${path%/*}"
  partial=${path%/*}/.gpuyard-partial
  rm -f "$partial"
  if [ -e "$path" ] && [ "$2" != 600 ]; then cp -a "$path" "$partial"; else install -m "$2" /dev/null "$partial"; fi
  cat "$3" > "$partial"
  sync "$partial"
  mv "$partial" "$path"
}

# put_file PATH MODE CHECKSUM_WHEN_PLANNED [BASE64]
put_file() {
  [ "$(checksum "$1")" = "$3" ] || fail "$1 has changed since it was planned; run the command again"
  if [ $# = 3 ]; then replace "$1" "$2"; return; fi
  printf %s "$4" | base64 -d > "$entry/files/.new"
  replace "$1" "$2" "$entry/files/.new"
  rm "$entry/files/.new"
}

restore_files() {
  for record in "$entry"/files/*; do
    [ -e "$record/new" ] || continue
    path=$(cat "$record/path")
    now=$(checksum "$path")
    if [ "$now" = "$(checksum "$record/old")" ]; then
      continue
    elif [ "$now" != "$(cat "$record/new")" ]; then
      kept=
      if [ -e "$record/old" ]; then
        kept=$STATE/kept/${path##*/}.$(checksum "$record/old" | cut -c 1-8)
        install -d -m 700 "$STATE/kept"
        cp -a "$record/old" "$kept"
      fi
      tell "$path was changed by someone else since, and is left as it is${kept:+; its backup is $kept}"
    elif [ -e "$record/old" ]; then
      mkdir -p "${path%/*}"
      cp -a "$record/old" "${path%/*}/.gpuyard-partial"
      sync "${path%/*}/.gpuyard-partial"
      mv "${path%/*}/.gpuyard-partial" "$path"
    else
      rm "$path"
      if [ -e "$record/made-folder" ]; then rmdir "${path%/*}" 2> /dev/null || :; fi
    fi
  done
}

# If another undo has just dropped the entry, there is nothing left to do.
open_entry() {
  entry=$STATE/journal/$1
  [ -d "$entry" ] || exit 0
}

drop_entry() {
  rm -rf "$STATE/dropped"
  mv "$entry" "$STATE/dropped"
  rm -rf "$STATE/dropped"
}

#!/usr/bin/env bash
# Usage: keep.sh DIR [MYSQLD OPTIONS]
# Starts or restarts a server for each line of input. Input ends when the tests do, however they
# end, and the server and DIR then go too.
server=''
clean_up() {
  [[ -z $server ]] || { kill -KILL -- "-$server" && wait "$server"; } 2>/dev/null
  rm -rf "$1"
}
trap 'clean_up "$1"' EXIT

while read -r; do
  [[ -z $server ]] || { kill -TERM "$(<"$1/pid")" && wait "$server"; }
  set -m
  "$(dirname "$0")/../../scripts/server" serve "$@" </dev/null &
  server=$!
  set +m
done

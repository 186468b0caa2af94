# shellcheck shell=bash
# Runs a command beside a database server. Source it from the root of the repository.

source scripts/lib/install.sh
source scripts/lib/broker.sh

server_name='' server_dir='' server_pid='' command_pid=''

# read_arguments "$@": takes out `--server NAME` and leaves the rest in `arguments`.
read_arguments() {
  arguments=()
  while (($#)); do
    case $1 in
      --server)
        [[ -n ${2:-} ]] || die "--server needs a name, such as mysql-8.4 or mariadb."
        server_name=$2
        shift
        ;;
      --server=*) server_name=${1#*=} ;;
      *) arguments+=("$1") ;;
    esac
    shift
  done
}

# use_server test|bench: leaves DATABASE_URL naming a server until the script ends.
use_server() {
  [[ -n ${DATABASE_URL:-} && -z $server_name ]] && return
  local mysqld password options
  mysqld=$(find_server "$server_name")
  say "Starting a throwaway server: $("$mysqld" --version)"
  server_dir=$(mktemp -d "${TMPDIR:-/tmp}/reliable-mq.XXXXXX")
  options=(--no-defaults --datadir="$server_dir/data" --tmpdir="$server_dir")
  ((EUID != 0)) || options+=(--user=root)

  if is_mariadb "$mysqld"; then
    run mariadb-install-db "${options[@]}" --skip-test-db --skip-name-resolve
  else
    run "$mysqld" "${options[@]}" --initialize-insecure
  fi >"$server_dir/log" 2>&1 || server_failed

  # Without name lookups root can use only the socket, so other users of the machine are kept out.
  password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
  cat >"$server_dir/account.sql" <<SQL
CREATE USER IF NOT EXISTS mq@'127.0.0.1' IDENTIFIED BY '$password';
GRANT ALL ON *.* TO mq@'127.0.0.1' WITH GRANT OPTION;
SQL
  options+=(
    --init-file="$server_dir/account.sql" --socket="$server_dir/socket" --pid-file="$server_dir/pid"
    --bind-address=127.0.0.1 --skip-name-resolve --loose-mysqlx=OFF --max-connections=1000
  )
  if [[ $1 == test ]]; then
    options+=(--innodb-buffer-pool-size=512M --innodb-flush-log-at-trx-commit=2 --sync-binlog=0)
  elif is_mariadb "$mysqld"; then
    options+=(--innodb-buffer-pool-size=4G --innodb-log-file-size=2G)
  else
    options+=(--innodb-buffer-pool-size=4G --innodb-redo-log-capacity=2G)
  fi
  listen "$mysqld" "${options[@]}"
  export DATABASE_URL=mysql://mq:$password@127.0.0.1:$server_port
}

# listen MYSQLD OPTION...: only binding a port proves it free, so the server tries a few.
listen() {
  for _ in 1 2 3 4 5; do
    server_port=$((20000 + RANDOM % 12000)) # below the ports that clients are given
    : >"$server_dir/log"
    spawn "$@" --port="$server_port" >>"$server_dir/log" 2>&1
    server_pid=$!
    local deadline=$((SECONDS + 120))
    while kill -0 "$server_pid" 2>/dev/null; do
      grep -q 'ready for connections' "$server_dir/log" && return
      ((SECONDS < deadline)) || server_failed
      sleep 0.1
    done
    server_pid=''
    grep -q 'Bind on TCP/IP port' "$server_dir/log" || break
  done
  server_failed
}

server_failed() {
  tail -n 20 "$server_dir/log" >&2
  die "the server did not start."
}

# In a process group of its own a child misses Ctrl-C, so clean_up can end things in order.
spawn() {
  set -m
  "$@" </dev/null &
  set +m
}

# run COMMAND...: bash holds signals back during a foreground command, but not during `wait`.
run() {
  local status=0
  spawn "$@"
  command_pid=$!
  wait "$command_pid" || status=$?
  command_pid=''
  return "$status"
}

clean_up() {
  trap '' INT TERM HUP
  set +e
  # The command goes first, since it may need the server to drop its databases.
  [[ -z $command_pid ]] || { kill -TERM -- "-$command_pid" && wait "$command_pid"; } 2>/dev/null
  [[ -z $server_pid ]] || { kill -KILL "$server_pid" && wait "$server_pid"; } 2>/dev/null
  stop_broker
  [[ -z $server_dir ]] || rm -rf "$server_dir"
}

trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

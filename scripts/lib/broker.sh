# shellcheck shell=bash
# Finds RabbitMQ, installs it where there is none, and runs one beside a command.

broker_cache=${XDG_CACHE_HOME:-$HOME/.cache}/reliable-mq
broker_dir='' broker_pid=''

# unpack_debs PREFIX PACKAGE...: unlike an install, this needs no root and starts no service.
unpack_debs() {
  local prefix=$1 work deb
  shift
  have apt-get || return 1
  say "Unpacking $* from Debian into $prefix"
  mkdir -p "$broker_cache" && work=$(mktemp -d "$broker_cache/debs.XXXXXX") || return 1
  if (cd "$work" && { apt-get -qq download "$@" || { apt-get -qq update && apt-get -qq download "$@"; }; }) >&2; then
    for deb in "$work"/*.deb; do dpkg -x "$deb" "$work/root" || return 1; done
    rm -rf "$prefix" && mv "$work/root" "$prefix"
  fi
  rm -rf "$work"
  [[ -d $prefix ]]
}

# Each function below prints the directory of RabbitMQ's own scripts, or fails.

rabbitmq_from_conda() {
  local prefix=$broker_cache/rabbitmq-4 conda
  if [[ ! -x $prefix/bin/rabbitmq-server ]]; then
    conda=$(command -v micromamba || command -v conda) || return 1
    say "Installing RabbitMQ 4 from conda-forge into $prefix"
    rm -rf "$prefix" # what an interrupted install left
    "$conda" create -qy -p "$prefix" --override-channels -c conda-forge rabbitmq-server=4 >&2 || return 1
  fi
  echo "$prefix/lib/rabbitmq/sbin"
}

# rabbitmq_from_debian MAJOR: an empty version takes whichever the release has.
rabbitmq_from_debian() {
  local prefix=$broker_cache/rabbitmq-debian found
  local erl=$prefix/usr/lib/erlang/bin/erl
  [[ -d $prefix ]] || unpack_debs "$prefix" rabbitmq-server \
    erlang-{asn1,base,crypto,eldap,inets,mnesia,os-mon,parsetools,public-key,runtime-tools,ssl,syntax-tools,tools,xmerl} ||
    return 1
  # Debian's erl has its place of installation written in.
  if grep -q '=/usr/lib/erlang\|="/usr/lib/erlang' "$erl"; then
    sed -i -E "s#(=\"?)/usr/lib/erlang#\1$prefix/usr/lib/erlang#" "$erl"
  fi
  found=("$prefix"/usr/lib/rabbitmq/lib/rabbitmq_server-"$1"*/sbin)
  [[ -d ${found[0]} ]] && echo "${found[0]}"
}

# find_broker NAME: an empty name takes whichever broker is nearest.
find_broker() {
  local conda="micromamba or conda (this script then fetches RabbitMQ)"
  case $1 in
    '') rabbitmq_from_conda || rabbitmq_from_debian '' || die "no RabbitMQ. Install $conda, or use Debian." ;;
    rabbitmq-4) rabbitmq_from_conda || rabbitmq_from_debian 4 || die "no RabbitMQ 4. Install $conda." ;;
    rabbitmq-3) rabbitmq_from_debian 3 || die "no RabbitMQ 3. It comes from Debian 12." ;;
    *) die "unknown broker '$1'. Choose rabbitmq-3 or rabbitmq-4." ;;
  esac
}

# use_erlang_of SBIN: puts the Erlang that came with that RabbitMQ on the PATH.
use_erlang_of() {
  export ERL_ROOTDIR=${1%/lib/rabbitmq/*}/lib/erlang
  local erts=("$ERL_ROOTDIR"/erts-*/bin)
  PATH=$ERL_ROOTDIR/bin:${erts[0]}:$PATH
}

# Lets python3 import pika, the independent client of the tests.
use_pika() {
  local prefix=$broker_cache/pika
  have python3 || apt_install python3-minimal || die "the tests need python3."
  export PYTHONPATH=$prefix:$prefix/usr/lib/python3/dist-packages${PYTHONPATH:+:$PYTHONPATH}
  python3 -c 'import pika' 2>/dev/null || python3 -m pip install -q --target "$prefix" 'pika>=1.2,<2' >&2 ||
    unpack_debs "$prefix" python3-pika || die "the tests need pika (pip install pika)."
}

# start_broker: begins to start a throwaway broker, unless AMQP_URL names one. It needs server.sh.
start_broker() {
  [[ -n ${AMQP_URL:-} && -z ${BROKER:-} ]] && return
  find_broker "${BROKER:-}" >/dev/null
  say "Starting a throwaway RabbitMQ"
  broker_dir=$(mktemp -d "${TMPDIR:-/tmp}/reliable-mq.XXXXXX")
  spawn scripts/broker serve "$broker_dir"
  broker_pid=$!
}

# await_broker: leaves AMQP_URL naming a broker until the script ends.
await_broker() {
  [[ -n $broker_pid ]] || return 0
  local deadline=$((SECONDS + 180))
  until [[ -s $broker_dir/url ]]; do
    { kill -0 "$broker_pid" 2>/dev/null && ((SECONDS < deadline)); } || die "the broker did not start."
    sleep 0.1
  done
  AMQP_URL=$(<"$broker_dir/url")
  export AMQP_URL
}

stop_broker() {
  [[ -z $broker_pid ]] || { kill -KILL -- "-$broker_pid" && wait "$broker_pid"; } 2>/dev/null
  [[ -z $broker_dir ]] || rm -rf "$broker_dir"
}

# shellcheck shell=bash
# Shared by tests/setup, tests/run and benches/run.

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif type -P sudo >/dev/null; then
    sudo env "HOME=$HOME" "PATH=$PATH:/usr/sbin:/sbin" "$@"
  else
    echo "root or sudo is needed to run: $*" >&2
    return 1
  fi
}

# Compiles as the calling user, so that root owns nothing in target/, and runs the result as root.
cargo_as_root() { # SUBCOMMAND ARGUMENT...
  local runner=()
  if ((EUID != 0)) && type -P sudo >/dev/null; then
    local name kept=''
    for name in PATH HOME CI RUST_TEST_THREADS RUST_BACKTRACE "${!NODEGATE_@}"; do
      [[ ! -v $name ]] || kept+=", '''$name=${!name}'''"
    done
    runner=(--config "target.'cfg(unix)'.runner = ['sudo', 'env'$kept]")
  fi
  cargo "$1" --locked "${runner[@]}" "${@:2}"
}

# Makes the lab run the static binary that nodes get, without building the tests a second time.
use_release_build() {
  [[ -z ${NODEGATE_BIN:-} ]] || return 0
  NODEGATE_BIN=$(packaging/compile "$(uname -m)")
  export NODEGATE_BIN
}

#!/bin/sh
# Installs nodegate. Safe to run again.
set -eu
umask 022
url=@URL@
sha256=@SHA256@
bin=/usr/local/bin
config=@CONFIG_PATH@

fail() { echo "nodegate: $1; nothing was installed" >&2; exit 1; }
verify() { echo "$sha256  $1" | sha256sum -c --status 2>/dev/null; }
put() { mkdir -p "$(dirname "$1")"; cat >"$1.new"; sync "$1.new"; mv -f "$1.new" "$1"; }

mkdir -p $bin
new=$(mktemp -d $bin/.nodegate.XXXXXX)
trap 'rm -rf "$new" $config.next; rmdir ${config%/*} 2>/dev/null || :' EXIT
trap 'exit 1' HUP INT TERM
if verify $bin/nodegate; then
  cp $bin/nodegate "$new/nodegate"
else
  command -v curl >/dev/null || fail "curl is missing"
  # Bounded, because the node's join step may be waiting behind this script.
  for pause in 1 2 4 8 15 30 30 last; do
    curl -fgsSL --connect-timeout 10 -Y 1000 -y 15 -m 120 -o "$new/nodegate" "$url" && break
    [ $pause != last ] || fail "the download failed"
    sleep $pause
  done
  verify "$new/nodegate" || fail "the download has the wrong checksum"
fi
chmod 755 "$new" "$new/nodegate"
# As the daemon will read it: beside conf.d, and not as root.
put $config.next <<'END'
@CONFIG@
END
user=$(id -u nodegate 2>/dev/null) || user=65534
group=$(id -g nodegate 2>/dev/null) || group=65534
chroot --userspec="$user:$group" / "$new/nodegate" validate --config $config.next ||
  fail "this binary cannot run here with these settings"

sync "$new/nodegate"
mv -f "$new/nodegate" $bin/nodegate
[ ! -e $config ] || cmp -s $config.next $config || cp --backup=numbered $config $config.old
mv -f $config.next $config
@FILES@
systemd-sysusers nodegate.conf
systemctl daemon-reload
systemctl kill -s HUP systemd-logind 2>/dev/null || :
systemctl enable nodegate
systemctl restart nodegate

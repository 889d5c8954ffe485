#!/bin/sh
# Installs nodegate. Safe to run again.
set -eu
umask 022
url='https://example.com/nodegate-amd64'
sha256=0000000000000000000000000000000000000000000000000000000000000000
bin=/usr/local/bin
config=/etc/nodegate/nodegate.toml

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
# From `nodegate generate`. Put your own settings in conf.d/*.toml.
ports = [30080, 30443]
[checks.kubelet]
url = "http://127.0.0.1:10248/healthz"
END
user=$(id -u nodegate 2>/dev/null) || user=65534
group=$(id -g nodegate 2>/dev/null) || group=65534
chroot --userspec="$user:$group" / "$new/nodegate" validate --config $config.next ||
  fail "this binary cannot run here with these settings"

sync "$new/nodegate"
mv -f "$new/nodegate" $bin/nodegate
[ ! -e $config ] || cmp -s $config.next $config || cp --backup=numbered $config $config.old
mv -f $config.next $config
put /etc/sysusers.d/nodegate.conf <<'END'
u nodegate - "Load balancer health check" /var/lib/nodegate
END
put /etc/systemd/logind.conf.d/50-nodegate.conf <<'END'
[Login]
InhibitDelayMaxSec=120
END
put /etc/systemd/network/10-nodegate.network <<'END'
[Match]
Name=nodegate*
[Link]
Unmanaged=yes
END
put /etc/systemd/system/nodegate.service <<'END'
[Unit]
Description=Load balancer health check for this Kubernetes node
After=dbus.service
Wants=nodegate-inhibit.socket
StartLimitIntervalSec=0
[Service]
Type=notify
ExecStart=/usr/local/bin/nodegate run
ExecReload=/bin/sh -c 'kill -HUP $MAINPID'
ExecReload=/usr/local/bin/nodegate validate
Restart=always
RestartSec=200ms
WatchdogSec=15
TimeoutStopSec=10
FileDescriptorStoreMax=128
Nice=-5
OOMScoreAdjust=-900
User=nodegate
Group=nodegate
StateDirectory=nodegate
StateDirectoryMode=0700
RuntimeDirectory=nodegate
RuntimeDirectoryMode=0700
RuntimeDirectoryPreserve=yes
UMask=0077
AmbientCapabilities=CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE
CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE
NoNewPrivileges=yes
DevicePolicy=closed
DeviceAllow=/dev/net/tun rw
LockPersonality=yes
MemoryDenyWriteExecute=yes
PrivateTmp=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectHome=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
BindReadOnlyPaths=/proc/sys/kernel/random
ProtectSystem=strict
RemoveIPC=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_NETLINK AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallFilter=~@privileged @resources
SystemCallFilter=capset setrlimit sched_setaffinity
SystemCallErrorNumber=EPERM
[Install]
WantedBy=multi-user.target
END
put /etc/systemd/system/nodegate-inhibit.socket <<'END'
[Unit]
Description=Shutdown lock for nodegate
PartOf=nodegate.service
DefaultDependencies=no
After=sysinit.target nodegate-user.service
[Socket]
ListenStream=/run/nodegate-inhibit.sock
SocketGroup=nodegate
SocketMode=0660
Accept=yes
MaxConnections=4
RemoveOnStop=yes
END
put /etc/systemd/system/nodegate-inhibit@.service <<'END'
[Unit]
Description=Shutdown lock for nodegate
CollectMode=inactive-or-failed
[Service]
ExecStart=systemd-inhibit --what=shutdown --mode=delay --who=nodegate --why=Draining cat
StandardInput=socket
StandardError=journal
CapabilityBoundingSet=
NoNewPrivileges=yes
ProtectSystem=strict
END
systemd-sysusers nodegate.conf
systemctl daemon-reload
systemctl kill -s HUP systemd-logind 2>/dev/null || :
systemctl enable nodegate
systemctl restart nodegate

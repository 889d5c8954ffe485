//! Reasons that the component checks, the user checks and the verdict itself give.

reasons! {
    RUNTIME_DOWN = "runtime-down", "The container runtime is not running.",
        "See `systemctl status containerd` (or crio), and check that the unit is enabled.";
    KUBELET_DOWN = "kubelet-down", "The kubelet is not running, or does not answer.",
        "See `journalctl -u kubelet`. After a reboot, look for a disabled unit or swap that came back.";
    PROXY_NOT_SYNCED = "proxy-not-synced", "kube-proxy runs but has not written its rules yet, whatever its own health port says.",
        "It needs the API server first: see kube-proxy's log. A large cluster takes some seconds.";
    PROXY_DOWN = "proxy-down", "The service proxy is not running, or says that it is stuck.",
        "See the kube-proxy (or Cilium) pod on this node, and its log.";
    PROXY_UNPROVEN = "proxy-unproven", "There is a kubelet, but no proof yet that anything has programmed Services here.",
        "Wait for kube-proxy. With another service proxy, set `ports`, or give [checks.service-proxy] a ClusterIP as `address`.";
    INGRESS_DOWN = "ingress-down", "The ingress controller is gone or does not answer.",
        "See the ingress pod on this node. If it left on purpose, run `nodegate forget ingress`.";
    INGRESS_NOT_READY = "ingress-not-ready", "The ingress controller says that it is not ready.",
        "It is starting or shutting down: see its log.";
    API_SERVER_UNREACHABLE = "api-server-unreachable", "The API server does not answer from this node.",
        "Traffic still flows, but Services will go stale. Check the control plane and the way to it.";
    SELF_LOOP = "self-loop", "The check's answer came from nodegate itself, which proves nothing.",
        "Point the check at the component's own port, and keep that port apart from `listen`.";
    REFUSED = "refused", "Nothing accepts the connection.", "Start the program, or correct the check's address.";
    UNREACHABLE = "unreachable", "The address cannot be reached, or its name does not resolve.",
        "Check the name, the route and the firewall.";
    TIMEOUT = "timeout", "No complete answer came in time.",
        "The program is hung or its packets are dropped. If it is only slow, raise the check's `timeout`.";
    TLS_FAILED = "tls-failed", "The TLS handshake failed.",
        "Give the check the right `ca_file` and `host`, or set `verify = false`.";
    BAD_RESPONSE = "bad-response", "The connection broke, or the answer is not HTTP.",
        "Check that the URL has the right port and scheme, and see the program's log.";
    BAD_STATUS = "bad-status", "The HTTP status is not an expected one.",
        "See the program's log. If this status is fine, add it to the check's `status`.";
    BAD_BODY = "bad-body", "The answer lacks the expected text.", "Compare the answer with the check's `body`.";
    UNIT_INACTIVE = "unit-inactive", "The systemd unit is not active.", "See `systemctl status` for the unit.";
    COMMAND_FAILED = "command-failed", "The check's command failed or could not start.",
        "Run it by hand as the nodegate user. It runs with no capabilities, inside the unit's sandbox.";
    FLAPPING = "flapping", "The check passes again, but has failed so often that it must stay good for a while.",
        "Wait, and mend the cause that the evidence names.";
    STALLED = "stalled", "nodegate has no recent result, so it no longer vouches for the node.",
        "See whether the node is starved or nodegate is stopped. Its watchdog restarts it.";
    NOTHING_TO_CHECK = "nothing-to-check", "Nothing here shows that this machine can serve traffic.",
        "On a worker, wait for the kubelet. Elsewhere, set `ports` or add a check.";
    STARTING = "starting", "The check has not finished its first run.", "Ask again in a second.";
    NO_PERMISSION = "no-permission", "nodegate lacks a privilege that this check needs.",
        "Run nodegate under its systemd unit, or as root.";
    PROBE_ERROR = "probe-error", "nodegate could not run the check, so its result is unknown.",
        "Read the evidence: the fault is on nodegate's side, such as no free file descriptors.";
    NOT_FOUND = "not-found", "This component has never been seen on this node.", "Nothing to do.";
    OK = "ok", "The check passes.", "Nothing to do.";
}

//! Reasons that the component checks, the user checks and the verdict itself give.

reasons! {
    RUNTIME_DOWN = "runtime-down", "The container runtime is not running.",
        "See `systemctl status containerd` (or crio), and check that the unit is enabled.";
    KUBELET_DOWN = "kubelet-down", "The kubelet is not running, or does not answer.",
        "See `journalctl -u kubelet`. After a reboot, look for a disabled unit or swap that came back.";
    PROXY_NOT_SYNCED = "proxy-not-synced", "kube-proxy is running but has not written its rules yet, even if its own health port says 200.",
        "Wait a few seconds in a large cluster. If it lasts, look in kube-proxy's log for errors in reaching the API server.";
    PROXY_DOWN = "proxy-down", "kube-proxy, or the agent that replaces it, does not answer or reports that it is unhealthy.",
        "Read the log of the kube-proxy or Cilium pod on this node. kube-proxy answers only once it has reached the API server.";
    PROXY_UNPROVEN = "proxy-unproven", "The kubelet is running, but no Service has worked through this node yet.",
        "Wait for kube-proxy. With another service proxy, set `ports`, or give [checks.service-proxy] a ClusterIP as `address`.";
    INGRESS_DOWN = "ingress-down", "The ingress controller is gone or does not answer.",
        "Check the ingress pod on this node. If you removed it on purpose, run `nodegate forget ingress`.";
    INGRESS_NOT_READY = "ingress-not-ready", "The ingress controller says that it is not ready.",
        "Wait if it is starting or shutting down. Otherwise, read its log.";
    API_SERVER_UNREACHABLE = "api-server-unreachable", "The API server does not answer from this node.",
        "Check the control plane, and this node's route and firewall to it. Traffic still flows, but this node misses changes to Services.";
    SELF_LOOP = "self-loop", "The check reached nodegate itself, and not the component that it is meant to test.",
        "Point the check at the component's own port, and set `listen` to a different one.";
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
        "Read the program's log. If this status is fine, add it to the check's `status`.";
    BAD_BODY = "bad-body", "The response does not contain the expected text.", "Compare the answer with the check's `body`.";
    UNIT_INACTIVE = "unit-inactive", "The systemd unit is not active.", "See `systemctl status` for the unit.";
    COMMAND_FAILED = "command-failed", "The check's command failed or could not start.",
        "Run it by hand as the nodegate user. It runs with no capabilities, inside the unit's sandbox.";
    SHARED_FAILURE = "shared-failure", "The check fails on other nodes too, so this node stays in: leaving would help nobody.",
        "Look for what the nodes share: a Service, its pods, a firewall rule, the config. Clients may be affected on every node.";
    FLAPPING = "flapping", "The check passes again, but it has failed repeatedly, so it must keep passing for a while before the node returns.",
        "Wait for up to a minute. `nodegate events` shows the earlier failures and their causes.";
    STALLED = "stalled", "nodegate has no recent result for this check, so it cannot tell whether the node works.",
        "Check whether the node is short of CPU or memory. If nodegate is hung, systemd's watchdog restarts it.";
    NOTHING_TO_CHECK = "nothing-to-check", "nodegate has found no kubelet, ingress or port to check on this machine.",
        "On a Kubernetes node, wait for the kubelet to start. Elsewhere, name a port with `ports` or `run --port`, or add a check.";
    STARTING = "starting", "The check has not finished its first run.", "Ask again in a second.";
    NO_PERMISSION = "no-permission", "nodegate lacks a privilege that this check needs.",
        "Run nodegate under its systemd unit, or as root.";
    PROBE_ERROR = "probe-error", "nodegate could not run the check, so its result is unknown.",
        "The evidence names what nodegate itself ran short of, such as file descriptors.";
    NOT_FOUND = "not-found", "This component has never been seen on this node.", "Nothing to do.";
    OK = "ok", "The check passes.", "Nothing to do.";
}

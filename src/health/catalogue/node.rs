//! Reasons about drains, the load balancer's checks, reboots and nodegate itself.

reasons! {
    DRAINED = "drained", "Somebody drained this node.",
        "When the work is done, run `nodegate undrain`. If the evidence names an annotation of the Node, remove that instead.";
    SHUTTING_DOWN = "shutting-down", "The machine is shutting down.", "Nothing to do. A cancelled shutdown ends this.";
    NODE_INELIGIBLE = "node-ineligible", "The node is being deleted, scaled down or excluded from load balancers.",
        "Nothing to do. It ends if the taint or the label is removed from the Node.";
    NODE_UNREADABLE = "node-unreadable", "nodegate cannot watch this node's Node object, so the drains and mutes that it last read there stay in effect.",
        "Check the API server, and the settings and RBAC of [kubernetes]. To ignore a drain that it ordered, mute node-watch.";
    ANNOTATION_INVALID = "annotation-invalid", "The Node's annotation nodegate/mute names a check that does not exist.",
        "Use the names that `nodegate status` shows, separated by commas.";
    AUTO_REPAIR_RISK = "auto-repair-risk", "A check that replaces machines may be asking the check port.",
        "Point auto-healing, instance repair and kube-proxy's own probes away from /healthz on this port.";
    NOT_RUNNING = "not-running", "nodegate is not running, so nothing answers the load balancer.",
        "Run `systemctl start nodegate`, and see `journalctl -u nodegate`.";
    LB_WRONG_PATH = "lb-wrong-path", "The load balancer asks for a path that nodegate does not serve.",
        "Set its health check path to /healthz, or add its path to `aliases`.";
    LB_WRONG_PROTOCOL = "lb-wrong-protocol", "The load balancer does not speak plain HTTP to the check port.",
        "Set its health check to HTTP with the path /healthz. If it can only check TCP, point it at a [[tcp_listener]].";
    NO_PEERS = "no-peers", "No peer answers, so this node decides alone. It stays in when only some requests fail, and a change that breaks one port on every node can take them all out.",
        "Allow TCP between the nodes on the check port. Where the cloud routes the pods, apply `packaging/kubernetes/peers.yaml` or set `peers`.";
    NO_LB_CHECKS = "no-lb-checks", "No load balancer is checking this node.",
        "Point the health check at the check port, and open that port to the load balancer in the security group and the host firewall.";
    LB_TIMING = "lb-timing", "The timing of the checks is too tight, or leaves too little time to drain this node.",
        "Set the values that the evidence gives.";
    SERVICE_PENDING = "service-pending", "A LoadBalancer Service has no address.",
        "Install the cloud controller or give it the permission that it lacks, or point a load balancer of your own at the NodePorts.";
    KUBECTL_FAILED = "kubectl-failed", "kubectl could not list the Services, so doctor cannot tell whether any is pending.",
        "Check that kubectl is on PATH, and that the kubeconfig reaches the API server.";
    REBOOT_RISK = "reboot-risk", "Something works now, but will stop working after a reboot.", "Make the setting that the evidence names permanent.";
    IN_POD = "in-pod", "A pod cannot read the node's units or files, answer before the kubelet starts, or hold a shutdown.",
        "Drain the node before a reboot, or run nodegate as a systemd service.";
    CONFIG_INVALID = "config-invalid", "The config file has an error. nodegate runs on the last good config, and cannot start if it has none.",
        "Correct the file, check it with `nodegate validate`, then run `systemctl reload nodegate`.";
    STATE_UNWRITABLE = "state-unwritable", "State cannot be stored, so drains and boot history will not survive a reboot.",
        "Free space in the state directory, or correct its permissions.";
    STATE_SET_ASIDE = "state-set-aside", "The state file could not be used. It was kept under another name, and the history starts again.",
        "If the node was meant to be drained, drain it again.";
}

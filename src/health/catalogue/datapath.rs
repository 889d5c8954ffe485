//! Reasons why traffic to a port does not get through.

reasons! {
    PORT_NOT_SERVED = "port-not-served", "Nothing on this node serves the port.",
        "Install or start an ingress on this port, or point the load balancer at a working NodePort.";
    PORT_UNPROVEN = "port-unproven", "The port has not been probed yet.", "Ask again in a second.";
    CHECK_PORT_SHADOWED = "check-port-shadowed", "Something else has the check port, so the load balancer never reaches nodegate.",
        "Move the pod's hostPort or the other process to another port, or change `listen`.";
    CHECK_PORT_BLOCKED = "check-port-blocked", "The host firewall stops the check port or a TCP listener.",
        "Admit the load balancer to this port, in the running firewall and in its saved rules.";
}

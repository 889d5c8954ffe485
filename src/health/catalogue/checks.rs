//! Reasons that the component checks and user checks give.

reasons! {
    NO_PERMISSION = "no-permission", "nodegate lacks a privilege that this check needs.",
        "Run nodegate under its systemd unit, or as root.";
    PROBE_ERROR = "probe-error", "nodegate could not run the check, so its result is unknown.",
        "Read the evidence: the fault is on nodegate's side, such as no free file descriptors.";
    NOT_FOUND = "not-found", "This component has never been seen on this node.", "Nothing to do.";
    OK = "ok", "The check passes.", "Nothing to do.";
}

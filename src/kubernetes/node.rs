//! What a Node object orders.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::boot::NodeOrders;
use crate::text::printable;

const DRAIN: &str = "nodegate/drain";
pub const MUTE: &str = "nodegate/mute";
const MAX_MUTES: usize = 256;
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// kubeadm leaves `EXCLUDED` on these nodes for good.
const CONTROL_PLANE: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
/// Each means that the machine is about to go. The autoscaler's `DeletionCandidateOfClusterAutoscaler` and the AWS
/// handler's `rebalance-recommendation` do not: they steer scheduling, and can stay on a whole pool for hours.
const TERMINATION_TAINTS: [&str; 7] = [
    "karpenter.sh/disrupted",
    // Karpenter before 1.0.
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/scheduled-maintenance",
    "cloud.google.com/impending-node-termination",
];

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    spec: Spec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub resource_version: String,
    deletion_timestamp: Option<String>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
}

#[derive(Debug, Deserialize)]
struct Taint {
    key: String,
    effect: String,
}

impl Node {
    pub fn orders(&self) -> NodeOrders {
        let annotations = &self.metadata.annotations;
        let mutes = annotations.get(MUTE).into_iter().flat_map(|list| list.split([',', ' ', '\t', '\r', '\n']));
        let mutes = mutes.filter(|name| !name.is_empty()).map(|name| printable(&name.to_lowercase(), 80));
        NodeOrders {
            node: self.metadata.name.clone(),
            drain: annotations.get(DRAIN).map(|reason| printable(reason, 300)),
            leaving: self.why_leaving(),
            mutes: mutes.take(MAX_MUTES).collect(),
        }
    }

    fn why_leaving(&self) -> Option<String> {
        let labels = &self.metadata.labels;
        let terminates = |it: &&Taint| TERMINATION_TAINTS.contains(&it.key.as_str()) && it.effect != "PreferNoSchedule";
        // As in the service controller, any value excludes the node but those that Go reads as false.
        let is_false = |value: &str| ["0", "f", "F", "false", "False", "FALSE"].contains(&value);
        let excluded = labels.get(EXCLUDED).is_some_and(|value| !is_false(value));
        if self.metadata.deletion_timestamp.is_some() {
            Some("is being deleted".into())
        } else if let Some(taint) = self.spec.taints.iter().find(terminates) {
            Some(format!("has the taint {}", taint.key))
        } else if excluded && !CONTROL_PLANE.iter().any(|role| labels.contains_key(*role)) {
            Some(format!("has the label {EXCLUDED}"))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn orders(node: Value) -> NodeOrders {
        serde_json::from_value::<Node>(node).unwrap().orders()
    }

    #[test]
    fn only_a_taint_that_announces_the_end_drains() {
        let drains = |key: &str, effect: &str| {
            orders(json!({"spec": {"unschedulable": true, "taints": [{"key": key, "effect": effect}]}}))
                .leaving
                .is_some()
        };
        assert!(
            drains("karpenter.sh/disrupted", "NoSchedule") && !drains("karpenter.sh/disrupted", "PreferNoSchedule")
        );
        assert!(drains("cloud.google.com/impending-node-termination", "NoExecute"));
        for key in [
            "node.kubernetes.io/unschedulable",
            "node.kubernetes.io/unreachable",
            "karpenter.sh/unregistered",
            "DeletionCandidateOfClusterAutoscaler",
            "aws-node-termination-handler/rebalance-recommendation",
        ] {
            assert!(!drains(key, "NoSchedule"), "{key}");
        }
    }

    #[test]
    fn the_label_drains_a_worker_unless_it_says_false() {
        let drains = |labels: Value| orders(json!({"metadata": {"labels": labels}})).leaving.is_some();
        assert!(["", "true", "karpenter"].iter().all(|value| drains(json!({EXCLUDED: value}))));
        assert!(!drains(json!({EXCLUDED: "false"})));
        assert!(CONTROL_PLANE.iter().all(|role| !drains(json!({EXCLUDED: "", *role: ""}))));
    }

    #[test]
    fn annotations_stay_text_and_mutes_are_a_list() {
        let orders =
            orders(json!({"metadata": {"annotations": {DRAIN: "new\ndisk", MUTE: " Ingress,port/80, dns\n"}}}));
        assert_eq!(orders.drain.as_deref(), Some("new\\ndisk"));
        assert_eq!(Vec::from_iter(orders.mutes), ["dns", "ingress", "port/80"]);
    }
}

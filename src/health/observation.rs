//! What one run of a check saw.

use serde::{Deserialize, Serialize};

use super::Share;
use super::catalogue::{Reason, checks::OK};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Pass,
    /// Broken, with nothing to show that the fault is this node's. Only peers that do better take the node out for it.
    Warn,
    /// Broken here. It takes the node out, unless its peers do no better.
    Fail,
    /// Could not look. The other evidence decides.
    Unknown,
    /// The component is not on this node.
    Absent,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    pub outcome: Outcome,
    pub reason: Reason,
    /// What was measured or read. May hold addresses and rule text, so the check port never shows it.
    pub evidence: String,
    /// An inference that the evidence does not prove.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guess: Option<String>,
    /// The component said so itself, so there is no need to see it twice.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub certain: bool,
    /// A port is dead, for a cause that was seen on this node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub proven: bool,
    /// Of a port. For any other check, passing stands for all requests and failing for none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<Share>,
}

impl Observation {
    pub fn new(outcome: Outcome, reason: Reason, evidence: impl Into<String>) -> Self {
        Self { outcome, reason, evidence: evidence.into(), guess: None, certain: false, proven: false, share: None }
    }

    pub fn pass(evidence: impl Into<String>) -> Self {
        Self::new(Outcome::Pass, OK, evidence)
    }

    pub fn warn(reason: Reason, evidence: impl Into<String>) -> Self {
        Self::new(Outcome::Warn, reason, evidence)
    }

    pub fn fail(reason: Reason, evidence: impl Into<String>) -> Self {
        Self::new(Outcome::Fail, reason, evidence)
    }

    pub fn unknown(reason: Reason, evidence: impl Into<String>) -> Self {
        Self::new(Outcome::Unknown, reason, evidence)
    }

    pub fn absent(evidence: impl Into<String>) -> Self {
        Self::new(Outcome::Absent, super::catalogue::checks::NOT_FOUND, evidence)
    }

    pub fn with_guess(self, guess: impl Into<String>) -> Self {
        Self { guess: Some(guess.into()), ..self }
    }

    pub fn certain(self) -> Self {
        Self { certain: true, ..self }
    }

    pub fn proven(self) -> Self {
        Self { proven: true, ..self }
    }

    pub fn with_share(self, share: Share) -> Self {
        Self { share: Some(share), ..self }
    }

    /// The cause is beyond doubt, so one peer that serves is enough to leave for.
    /// Perhaps only two nodes of 500 run the ingress.
    pub fn needs_one_peer(&self) -> bool {
        self.proven || self.certain
    }

    /// It passes, or only warns that some requests fail.
    pub fn works(&self) -> bool {
        self.passed() || (self.outcome == Outcome::Warn && self.share.is_some_and(|share| share.serves))
    }

    pub fn passed(&self) -> bool {
        self.outcome == Outcome::Pass
    }
}

//! What one run of a check saw.

use serde::{Deserialize, Serialize};

use super::catalogue::{Reason, checks::OK};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Pass,
    /// Broken, but not by this node's own fault: it ejects nobody.
    Warn,
    /// Broken by this node's own fault.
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
    #[serde(skip)]
    pub certain: bool,
}

impl Observation {
    pub fn new(outcome: Outcome, reason: Reason, evidence: impl Into<String>) -> Self {
        Self { outcome, reason, evidence: evidence.into(), guess: None, certain: false }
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

    pub fn passed(&self) -> bool {
        self.outcome == Outcome::Pass
    }
}

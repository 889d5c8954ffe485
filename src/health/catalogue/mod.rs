//! Every reason code, declared once with its meaning and advice.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Declares a group of reasons, root causes first: where several hold at once, the earliest is shown first.
macro_rules! reasons {
    ($($name:ident = $code:literal, $meaning:literal, $advice:literal;)*) => {
        $(#[doc = $meaning] pub const $name: super::Reason =
            super::Reason(&super::Entry { code: $code, meaning: $meaning, advice: $advice });)*
        pub(super) const ALL: &[super::Reason] = &[$($name),*];
    };
}

pub mod checks;
pub mod datapath;
pub mod node;
pub mod warnings;

/// The groups, root causes first, with their headings in the docs.
pub const GROUPS: &[(&str, &[Reason])] = &[
    ("Data path", datapath::ALL),
    ("Checks", checks::ALL),
    ("Drains, the load balancer and nodegate itself", node::ALL),
    ("DNS and host", warnings::ALL),
];

pub struct Entry {
    pub code: &'static str,
    pub meaning: &'static str,
    pub advice: &'static str,
}

#[derive(Clone, Copy)]
pub struct Reason(&'static Entry);

impl Reason {
    pub fn all() -> impl Iterator<Item = Self> {
        GROUPS.iter().flat_map(|(_, group)| group.iter().copied())
    }

    /// Lower is nearer the root cause.
    pub fn rank(self) -> usize {
        Self::all().take_while(|other| *other != self).count()
    }
}

impl std::ops::Deref for Reason {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        self.0
    }
}

impl PartialEq for Reason {
    fn eq(&self, other: &Self) -> bool {
        self.code == other.code
    }
}

impl Eq for Reason {}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.code)
    }
}

impl fmt::Debug for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.code)
    }
}

impl<'de> Deserialize<'de> for Reason {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let code = String::deserialize(deserializer)?;
        Self::all()
            .find(|reason| reason.code == code)
            .ok_or_else(|| serde::de::Error::custom(format!("unknown reason code {code:?}")))
    }
}

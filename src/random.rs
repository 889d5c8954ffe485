//! Random numbers, and hashes to pick and order by.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState};

/// Each `RandomState` has a new key, which begins with the kernel's randomness.
pub fn number() -> u64 {
    RandomState::new().hash_one(())
}

/// The same in every process, so that what was stored by it is found again after a restart.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

//! Black-box tests of the built program among real Kubernetes components. See docs/testing.md.

#[macro_use]
mod rig;

mod isolation;

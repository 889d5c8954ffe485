//! nodegate under real systemd, in a container or a virtual machine. `docs/testing.md` says how to run these.

mod recovery;
mod rig;

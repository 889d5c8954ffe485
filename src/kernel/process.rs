//! This process and its children: inherited sockets, limits, capabilities.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Whether this is the DaemonSet's container, whose manifest sets the variable.
pub fn in_pod() -> bool {
    std::env::var_os("NODEGATE_IN_POD").is_some()
}

/// The descriptors that systemd passed in. Call it once.
pub fn inherited_descriptors() -> Vec<OwnedFd> {
    // SAFETY: systemd gave these to this very process, and nothing else in it has claimed them.
    sd_notify::listen_fds().into_iter().flatten().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect()
}

/// Raises the limit on open files as far as we could use it, and returns the limit.
pub fn raise_descriptor_limit() -> usize {
    const ENOUGH: u64 = 8192;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(ENOUGH).min(ENOUGH);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
    getrlimit(Resource::Nofile).current.unwrap_or(ENOUGH) as usize
}

/// The command runs in its own session with no capabilities, even as root, and dies with the calling thread.
pub fn confine(command: &mut Command) {
    let shed = || -> io::Result<()> {
        rustix::process::setsid()?;
        // Its orphans stay under it while it lives, so that a sweep for another check leaves them alone.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // Only root may shrink the bounding set; for others, no_new_privs keeps it out of reach.
        for bit in 0..64 {
            let _ = thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
        }
        let none = CapabilitySet::empty();
        thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
        thread::set_no_new_privs(true)?;
        Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
    };
    // SAFETY: between fork and exec it makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(shed) };
}

/// A static glibc crashes if nsswitch.conf makes it load a module, so keep it to those that are built in.
pub fn use_built_in_name_lookups() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
        }
        // SAFETY: both are valid C strings, and no other thread runs yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

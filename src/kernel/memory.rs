//! Keeping the resident set to what the daemon goes on using.

/// glibc gives each thread a heap of its own, and after one large block it keeps all later ones for good.
/// Its fast bins keep small free blocks from merging, which spreads the rest over more pages.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set numbers in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MXFAST, 0);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 64 * 1024);
    }
}

/// Returns free heap to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

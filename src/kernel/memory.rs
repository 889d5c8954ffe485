//! Keeping the resident set to what the daemon goes on using.

use std::ffi::{c_int, c_void};

/// glibc gives each thread a heap of its own, and after one large block it keeps all later ones for good.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set numbers in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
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

/// Unmaps our code and constants, most of which only start-up needs. What is used again comes from the page cache.
pub fn release_code() {
    unsafe extern "C" fn release(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description of a loaded object.
        let (base, segments) = unsafe {
            let object = &*object;
            (object.dlpi_addr as usize, std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()))
        };
        let page = rustix::param::page_size();
        for segment in segments.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
            let start = base.wrapping_add(segment.p_vaddr as usize);
            let (first, end) = (start.next_multiple_of(page), (start + segment.p_filesz as usize) / page * page);
            // SAFETY: these whole pages were never writable, so they read the same when they are mapped again.
            unsafe { libc::madvise(first as *mut c_void, end.saturating_sub(first), libc::MADV_DONTNEED) };
        }
        0
    }
    // SAFETY: the callback has the signature that is asked for, and does not use the argument.
    unsafe { libc::dl_iterate_phdr(Some(release), std::ptr::null_mut()) };
}

//! Fetching a legacy table without holding all of it.
//!
//! The kernel gives a table only whole, in one call: some 25 MB at 10,000 Services. But it writes from front to back.
//! So a second thread makes the call while this one follows behind, parses, and gives the pages back.
//! The call may never yield, so the two must be on different processors. With only one, the table is briefly held whole.

use std::io;
use std::sync::atomic::{Ordering, fence};
use std::thread;
use std::time::Duration;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// No entry is longer, so the kernel has finished with all that lies this far behind its last write. Also a multiple
/// of every page size.
const STEP: usize = 64 * 1024;
/// Up to this size a second thread costs more than it saves.
const SMALL: usize = 1024 * 1024;

/// Keeps this thread on its processor until dropped.
struct Pinned {
    before: CpuSet,
    others: CpuSet,
}

impl Pinned {
    /// None: there is no other processor, or we may not choose.
    fn here() -> Option<Self> {
        let before = sched_getaffinity(None).ok().filter(|allowed| allowed.count() > 1)?;
        let (cpu, mut this, mut others) =
            (Some(sched_getcpu()).filter(|cpu| *cpu < CpuSet::MAX_CPU)?, CpuSet::new(), before);
        this.set(cpu);
        others.unset(cpu);
        sched_setaffinity(None, &this).ok().map(|()| Self { before, others })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.before);
    }
}

struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: the mapping is plain memory, and `follow` reads only what the other thread's system call has finished with.
unsafe impl Sync for Mapping {}

/// Has `fill` write `length` bytes to a buffer that starts with `request`, and passes all after `request` to `feed`,
/// which says how much of each piece it took.
pub fn stream(
    request: &[u8],
    length: usize,
    fill: impl Fn(*mut u8) -> io::Result<()> + Sync,
    mut feed: impl FnMut(&[u8]) -> usize,
) -> io::Result<()> {
    let mapping = Mapping::new(request, length)?;
    let mut taken = request.len();
    if length <= SMALL {
        mapping.fill(&fill)?;
    } else {
        let pinned = Pinned::here();
        thread::scope(|scope| {
            let call = || {
                let _ = pinned.as_ref().map(|pinned| sched_setaffinity(None, &pinned.others));
                mapping.fill(&fill)
            };
            let call = thread::Builder::new().name("xtables".into()).spawn_scoped(scope, call)?;
            taken = mapping.follow(taken, || call.is_finished(), &mut feed);
            call.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
        })?;
    }
    // SAFETY: the call has returned, so nothing writes any more.
    feed(unsafe { mapping.slice(taken, mapping.length) });
    Ok(())
}

impl Mapping {
    fn new(request: &[u8], length: usize) -> io::Result<Self> {
        let length = length.max(request.len());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new private mapping, at least as long as `request`.
        unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE)?;
            // A huge page could not be given back bit by bit. This fails where there are none.
            let _ = madvise(start, length, Advice::LinuxNoHugepage);
            start.cast::<u8>().copy_from(request.as_ptr(), request.len());
            Ok(Self { start: start.cast(), length })
        }
    }

    fn fill(&self, fill: impl Fn(*mut u8) -> io::Result<()>) -> io::Result<()> {
        fill(self.start)
    }

    /// Returns how far `feed` got by the time that the call ended.
    fn follow(&self, mut taken: usize, ended: impl Fn() -> bool, feed: &mut impl FnMut(&[u8]) -> usize) -> usize {
        let mut freed = 0;
        for finished in (STEP..self.length.saturating_sub(2 * STEP)).step_by(STEP) {
            while !self.is_written(finished + STEP) {
                if ended() {
                    return taken;
                }
                thread::sleep(Duration::from_micros(300));
            }
            fence(Ordering::Acquire);
            // SAFETY: the kernel has written a whole `STEP` beyond `finished`.
            taken += feed(unsafe { self.slice(taken, finished) });
            let spent = taken - taken % STEP;
            // SAFETY: whole pages of ours, which nobody reads or writes again.
            let _ = unsafe { madvise(self.start.add(freed).cast(), spent - freed, Advice::LinuxDontNeed) };
            freed = spent;
        }
        taken
    }

    /// Entries have a byte that is not zero in every page.
    fn is_written(&self, page: usize) -> bool {
        // SAFETY: aligned and within the mapping. Volatile, since the kernel may be writing there.
        (page..page + 4096).step_by(8).any(|at| unsafe { self.start.add(at).cast::<u64>().read_volatile() } != 0)
    }

    /// # Safety
    /// The range must lie within the mapping, and nothing may write to it any more.
    unsafe fn slice(&self, from: usize, to: usize) -> &[u8] {
        unsafe { std::slice::from_raw_parts(self.start.add(from), to - from) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and no borrow of it is left.
        let _ = unsafe { munmap(self.start.cast(), self.length) };
    }
}

//! The CPUs on which the calling thread may run.

use std::cell::RefCell;
use std::io;

use crate::ids::MAX_IDS;
use crate::{Error, IdSet, Result};

thread_local! {
    /// The mask that the thread had before it was narrowed here, and the one that it was given.
    static NARROWED: RefCell<Option<(IdSet, IdSet)>> = const { RefCell::new(None) };
}

/// The thread's mask, which the kernel keeps within its cpuset.
pub fn current() -> IdSet {
    // libc's own set stops at 1,024 CPUs, and the kernel refuses one that is too small for the machine.
    let mut words = [0_u64; MAX_IDS as usize / 64];
    // SAFETY: the kernel writes at most the given size.
    let bytes = unsafe { libc::syscall(libc::SYS_sched_getaffinity, 0, size_of_val(&words), words.as_mut_ptr()) };
    match usize::try_from(bytes) {
        Ok(bytes) => IdSet::from_words(&words[..bytes.div_ceil(8)], 64),
        // Only a sandbox refuses.
        Err(_) => (0..std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32)).collect(),
    }
}

/// The mask that was set from outside: the current one, unless that is what [`narrow`] left.
pub fn granted() -> IdSet {
    let current = current();
    NARROWED.with_borrow(|narrowed| match narrowed {
        Some((before, after)) if *after == current => before.clone(),
        _ => current,
    })
}

/// Binds the thread to those of `cpus` that it was granted, and returns them. `what` says whose they are.
pub fn narrow(cpus: &IdSet, what: &str) -> Result<IdSet> {
    let granted = granted();
    let both = cpus.and(&granted);
    if both.is_empty() {
        return Err(Error::System(format!(
            "this thread may run only on CPUs {granted}, and {what} has CPUs {cpus}; it stays where it was put"
        )));
    }
    Mask::new(&both).apply().map_err(|cause| Error::System(format!("cannot bind to CPUs {both}: {cause}")))?;
    // The cpuset may have shrunk meanwhile, and the kernel then trims the mask.
    let after = current();
    NARROWED.set(Some((granted, after.clone())));
    Ok(after)
}

/// A set of CPUs in the kernel's form.
pub struct Mask(Vec<u64>);

impl Mask {
    /// The mask of `cpus`.
    pub fn new(cpus: &IdSet) -> Self {
        Self(cpus.to_words())
    }

    /// Makes it the calling thread's, even if that widens it. It is one system call, and so may follow a fork.
    pub fn apply(&self) -> io::Result<()> {
        // SAFETY: the kernel reads at most the given size.
        match unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&*self.0), self.0.as_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

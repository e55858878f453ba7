//! What a rank needs of the process's resource limits, and what to tell a user whose limits are too low.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The size of the sparse file in which a process keeps what its peers read. Each peer on the host maps all of it.
pub const ARENA_BYTES: usize = 256 << 20;
/// The most descriptors that the library asks for, which is Linux's own default limit.
pub(crate) const MOST_DESCRIPTORS: usize = 1 << 20;

/// Raises the soft limit on descriptors to the hard one, as NCCL does. The usual soft one is too low for 1,000 ranks.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(MOST_DESCRIPTORS as u64);
    if limit.current.is_some_and(|current| current < wanted) {
        // If that is refused, running out is reported with the limit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
}

/// How many descriptors the process may have open.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The end of the message for a process that has run out of descriptors.
pub fn descriptor_remedy() -> String {
    let limit = descriptor_limit();
    format!(
        "; raise `ulimit -n` from {limit}: a rank needs about 40 descriptors, 2 more for each rank on its host, \
         and on each rail one for each of TUTTI_ENDPOINTS and for each link to another host"
    )
}

/// The end of the message for a process that is refused memory, if its address space has a limit.
pub(crate) fn address_space_remedy() -> String {
    let Some(limit) = getrlimit(Resource::As).current else { return String::new() };
    format!(
        "; raise `ulimit -v` from {} KiB: a rank maps {} MiB for each rank on its host, and uses little of that",
        limit >> 10,
        ARENA_BYTES >> 20
    )
}

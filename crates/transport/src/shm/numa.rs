//! Puts shared pages on the NUMA node of the rank that reads them. Otherwise they are on that of their first writer.

use std::sync::atomic::{AtomicU32, Ordering};

use rustix::mm::ProtFlags;
use tutti_sys::mapping::Mapping;

/// The unit of placement, which is the largest page size in use.
pub const SPAN: usize = 64 << 10;

/// The node on which pages are wanted.
#[derive(Clone, Copy)]
pub struct NumaPlacement {
    pub node: u32,
    /// How many nodes have readers, and so need a share of the slots.
    pub of: usize,
}

/// Has the untouched pages of a span come from `node`. Start-up logs a refusal; the pages work wherever they are.
pub fn settle(start: *mut u8, node: u32) {
    _ = tutti_topology::memory::prefer(start, SPAN, node);
}

/// Why this process cannot put pages on `node`, if it cannot. A container may forbid the call, and a cpuset the node.
pub fn obstacle(node: u32) -> Option<String> {
    let page =
        tutti_sys::mapping::create_file("tutti-probe").and_then(|file| Mapping::new(file, 0, SPAN, ProtFlags::READ));
    let placed = page.map(|page| tutti_topology::memory::prefer(page.start(), SPAN, node));
    placed.map_or_else(|error| Some(error.to_string()), |placed| Some(format!("mbind: {}", placed.err()?)))
}

/// The node of each span of slots, plus one. The first link to ask for a span decides.
///
/// The atomics order no other memory: at worst a thread touches a page a moment before it is placed.
pub struct Leases(Box<[AtomicU32]>);

impl Leases {
    pub fn new(spans: usize) -> Self {
        Self((0..spans).map(|_| AtomicU32::new(0)).collect())
    }

    /// How many of the first `spans` are for `node`.
    pub fn count(&self, spans: usize, node: u32) -> usize {
        self.0[..spans].iter().filter(|lease| lease.load(Ordering::Relaxed) == node.saturating_add(1)).count()
    }

    /// Whether `span` is assigned to `node`. If `start` is given, an unassigned span is first assigned to `node`.
    pub fn suits(&self, span: usize, node: u32, start: Option<*mut u8>) -> bool {
        let lease = &self.0[span];
        let wanted = node.saturating_add(1);
        if let Some(start) = start.filter(|_| lease.load(Ordering::Relaxed) == 0)
            && lease.compare_exchange(0, wanted, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        {
            settle(start, node);
        }
        lease.load(Ordering::Relaxed) == wanted
    }
}

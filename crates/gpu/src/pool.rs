//! The GPU memory that a rank's local peers write to, which is freed only once none of them has it open.

use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use tutti_cuda::{DeviceMemory, Imported};
use tutti_runtime::LeaseWatch;

use crate::unpoisoned;

/// A rank's direct links: their signals, and then the slots of those that it receives on.
pub struct Pool {
    pub memory: DeviceMemory,
    /// The stream of the rank's last collective, and how many it has queued, for the threads on its GPU to see.
    pub stream: AtomicUsize,
    pub queued: AtomicU64,
    /// The other processes that may have it open. Each holds its lease until it has closed what it imported.
    pub importers: OnceLock<Vec<LeaseWatch>>,
}

/// Another rank's pool.
pub enum Reached {
    Thread(Arc<Pool>),
    Process(Imported),
}

/// The pools whose owners have gone while another process had them open.
static ORPHANS: Mutex<Vec<Arc<Pool>>> = Mutex::new(Vec::new());

/// The owner's reference to its pool. If it is dropped while a peer has the pool open, the pool moves to `ORPHANS`.
pub struct OwnPool(pub Arc<Pool>);

impl OwnPool {
    pub fn new(memory: DeviceMemory) -> Self {
        Self(Arc::new(Pool { memory, stream: 0.into(), queued: 0.into(), importers: OnceLock::new() }))
    }
}

impl Drop for OwnPool {
    fn drop(&mut self) {
        if self.0.is_imported() {
            unpoisoned(ORPHANS.lock()).push(self.0.clone());
        }
    }
}

impl Pool {
    fn is_imported(&self) -> bool {
        self.importers.get().is_some_and(|importers| importers.iter().any(LeaseWatch::is_held))
    }
}

/// Frees the pools that have been closed since their owners went.
pub fn free_orphans() {
    let closed = Vec::from_iter(unpoisoned(ORPHANS.lock()).extract_if(.., |pool| !pool.is_imported()));
    drop(closed);
}

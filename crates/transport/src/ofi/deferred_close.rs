//! Keeps endpoints of the `shm` provider open for as long as another rank in this process might send to them.
//!
//! That provider does not map the memory of a peer in the same process, but uses the peer's own mapping, which closing
//! takes away. It moves data only while it is polled, so an endpoint that is only kept open touches none of its owner's
//! buffers.

use std::sync::{Arc, Mutex, Weak};

use tutti_ofi::Endpoint;
use tutti_sys::thread::unpoisoned;

/// What the workers of one job in one process share.
pub struct DeferredClose {
    context_id: u64,
    kept: Mutex<Vec<Endpoint>>,
}

impl DeferredClose {
    pub fn of(context_id: u64) -> Arc<Self> {
        static ALL: Mutex<Vec<Weak<DeferredClose>>> = Mutex::new(Vec::new());
        let mut all = unpoisoned(ALL.lock());
        all.retain(|deferred_close| deferred_close.strong_count() > 0);
        all.iter()
            .filter_map(Weak::upgrade)
            .find(|deferred_close| deferred_close.context_id == context_id)
            .unwrap_or_else(|| {
                let deferred_close = Arc::new(Self { context_id, kept: Mutex::default() });
                all.push(Arc::downgrade(&deferred_close));
                deferred_close
            })
    }

    pub fn unlink(&self) {
        unpoisoned(self.kept.lock()).iter().for_each(Endpoint::unlink);
    }

    /// Stops all transfers on these endpoints. It closes them, but keeps those of `shm` open and unpolled if another
    /// worker of the job is in this process.
    pub fn retire(self: &Arc<Self>, ports: impl IntoIterator<Item = Endpoint>) {
        let is_shared = |endpoint: &Endpoint| endpoint.offer().core() == "shm" && Arc::strong_count(self) > 1;
        unpoisoned(self.kept.lock()).extend(ports.into_iter().filter(is_shared));
    }
}

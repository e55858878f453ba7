//! Keeps ports of the `shm` provider open for as long as another rank in this process might send to them.
//!
//! That provider does not map the memory of a peer in the same process, but uses the peer's own mapping, which closing
//! takes away. It moves data only while it is polled, so a port that is merely kept touches nothing of its owner's.

use std::sync::{Arc, Mutex, Weak};

use tutti_ofi::Port;
use tutti_sys::thread::unpoisoned;

/// What the stations of one job in one process share.
pub struct Kin {
    tag: u64,
    kept: Mutex<Vec<Port>>,
}

impl Kin {
    pub fn of(tag: u64) -> Arc<Self> {
        static ALL: Mutex<Vec<Weak<Kin>>> = Mutex::new(Vec::new());
        let mut all = unpoisoned(ALL.lock());
        all.retain(|kin| kin.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).find(|kin| kin.tag == tag).unwrap_or_else(|| {
            let kin = Arc::new(Self { tag, kept: Mutex::default() });
            all.push(Arc::downgrade(&kin));
            kin
        })
    }

    pub fn unlink(&self) {
        unpoisoned(self.kept.lock()).iter().for_each(Port::unlink);
    }

    /// Ends all that the `ports` are doing.
    pub fn retire(self: &Arc<Self>, ports: impl IntoIterator<Item = Port>) {
        let is_shared = |port: &Port| port.offer().core() == "shm" && Arc::strong_count(self) > 1;
        unpoisoned(self.kept.lock()).extend(ports.into_iter().filter(is_shared));
    }
}

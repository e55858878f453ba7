//! Frees an engine's memory when that cannot deadlock.
//!
//! Freeing waits until the GPU is idle, and holds up the process's launches meanwhile. If ranks are threads, the kernel
//! that it waits for may need one of those launches. So memory is kept until all such ranks are idle.

use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, Weak};

use crate::engine::Engine;
use crate::unpoisoned;

/// The engines that have a peer in this process.
static THREADED: RwLock<Vec<Weak<Engine>>> = RwLock::new(Vec::new());
static RETIRED: Mutex<Vec<Arc<Engine>>> = Mutex::new(Vec::new());

pub fn enlist(engine: &Arc<Engine>) {
    if engine.terms.has_threads {
        unpoisoned(THREADED.write()).push(Arc::downgrade(engine));
    }
}

/// Held during a launch, so that none starts between finding all ranks idle and freeing.
pub fn launching(engine: &Engine) -> Option<RwLockReadGuard<'static, Vec<Weak<Engine>>>> {
    engine.terms.has_threads.then(|| unpoisoned(THREADED.read()))
}

/// Takes an engine whose kernels have all ended.
pub fn retire(engine: Arc<Engine>) {
    unpoisoned(RETIRED.lock()).push(engine);
    sweep();
}

/// Frees what has been retired, if it can.
pub fn sweep() {
    // A launch that holds the lock means that some rank is not idle.
    let Ok(mut threaded) = THREADED.try_write() else { return };
    threaded.retain(|engine| engine.strong_count() > 0);
    if threaded.iter().filter_map(Weak::upgrade).all(|engine| engine.is_drained()) {
        drop(std::mem::take(&mut *unpoisoned(RETIRED.lock())));
    }
}

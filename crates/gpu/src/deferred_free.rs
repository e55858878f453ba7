//! Frees an engine's memory when that cannot deadlock.
//!
//! Freeing waits until the GPU is idle, and holds up the process's launches meanwhile. If ranks are threads, the kernel
//! that it waits for may need one of those launches. So memory is kept until all such ranks are idle.

use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, Weak};
use std::time::{Duration, Instant};

use crate::engine::Engine;
use crate::{pool, unpoisoned};

/// The engines that have a peer in this process.
static THREADED: RwLock<Vec<Weak<Engine>>> = RwLock::new(Vec::new());
static RETIRED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

pub fn enlist(engine: &Arc<Engine>) {
    if engine.config.has_threads {
        unpoisoned(THREADED.write()).push(Arc::downgrade(engine));
    }
}

/// Held during a launch, so that none starts between finding all ranks idle and freeing.
pub fn launching(engine: &Engine) -> Option<RwLockReadGuard<'static, Vec<Weak<Engine>>>> {
    engine.config.has_threads.then(|| unpoisoned(THREADED.read()))
}

/// Drops an owner of CUDA's memory, now or else as soon as that cannot deadlock.
pub fn free_when_idle(owner: impl Send + 'static) {
    unpoisoned(RETIRED.lock()).push(Box::new(owner));
    sweep();
}

/// Takes an engine whose kernels have all ended. Waits until every other process has closed the engine's pool.
pub fn retire(engine: Arc<Engine>) {
    let exported = engine.links.pool().filter(|pool| pool.importers.get().is_some_and(|all| !all.is_empty()));
    let exported = exported.map(Arc::downgrade).unwrap_or_default();
    let start = Instant::now();
    free_when_idle(engine);
    while exported.strong_count() > 0 {
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_secs(1)));
        sweep();
    }
}

/// Frees what has been retired, if it can.
pub fn sweep() {
    // A launch that holds the lock means that some rank is not idle.
    let Ok(mut threaded) = THREADED.try_write() else { return };
    threaded.retain(|engine| engine.strong_count() > 0);
    if threaded.iter().filter_map(Weak::upgrade).all(|engine| engine.is_drained()) {
        let retired = std::mem::take(&mut *unpoisoned(RETIRED.lock()));
        drop(retired);
        pool::free_orphans();
    }
}

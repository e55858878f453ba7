//! The progress thread, which moves asynchronous work while no thread of the program waits for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread::JoinHandle;

use tutti_sys::error::Result;
use tutti_sys::fork::Singleton;
use tutti_sys::thread::{spawn, unpoisoned};
use tutti_transport::shm::bell::Bell;

use super::state::{Core, drive};
use crate::patience::Pace;

/// The thread, which starts with the first asynchronous call and ends when this is dropped.
#[derive(Default)]
pub struct ProgressThread(Arc<Desk>);

#[derive(Default)]
struct Desk {
    state: Mutex<State>,
    changed: Condvar,
    /// Counts changes to the list, so that the thread notices them without the lock.
    version: AtomicU64,
}

#[derive(Default)]
struct State {
    cores: Vec<Weak<Core>>,
    thread: Option<JoinHandle<()>>,
    parked: bool,
    stopped: bool,
}

fn is_unattended(core: &Core) -> bool {
    core.in_background.load(Ordering::Relaxed) && core.drivers.load(Ordering::Relaxed) == 0
}

impl ProgressThread {
    /// The one that this process's communicators share.
    pub fn get() -> Arc<Self> {
        static CURRENT: Singleton<ProgressThread> = Singleton::new();
        CURRENT.get_or_create(|| Ok(Self::default())).expect("no thread is started yet")
    }

    /// Has the thread drive `core` for as long as it has background work and no other driver.
    pub fn adopt(&self, core: &Arc<Core>, bell: &Bell) -> Result<()> {
        let mut state = unpoisoned(self.0.state.lock());
        if state.thread.is_none() {
            let desk = self.0.clone();
            state.thread = Some(spawn("tutti-progress", move || desk.serve())?);
        }
        if !state.cores.iter().any(|known| known.as_ptr() == Arc::as_ptr(core)) {
            state.cores.push(Arc::downgrade(core));
        }
        self.0.version.fetch_add(1, Ordering::Relaxed);
        let parked = state.parked;
        drop(state);
        if parked {
            self.0.changed.notify_one()
        } else {
            bell.ring()
        }
        Ok(())
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let mut state = unpoisoned(self.0.state.lock());
        state.stopped = true;
        let thread = state.thread.take();
        drop(state);
        self.0.changed.notify_one();
        thread.map(JoinHandle::join);
    }
}

impl Desk {
    fn serve(&self) {
        while let Some((adopted, version)) = self.take() {
            // A core is let go as soon as it is done or has another driver, who hands it back if work remains.
            let mut cores: Vec<_> = adopted.iter().filter_map(Weak::upgrade).collect();
            cores.retain(|core| is_unattended(core));
            while !cores.is_empty() && self.version.load(Ordering::Relaxed) == version {
                let driven: Vec<&Core> = cores.iter().map(Arc::as_ref).collect();
                let changed =
                    || self.version.load(Ordering::Relaxed) != version || !driven.iter().all(|it| is_unattended(it));
                drive(&driven, Pace::Background, None, changed);
                cores.retain(|core| is_unattended(core));
            }
            let mut state = unpoisoned(self.state.lock());
            for core in cores.iter().map(Arc::downgrade) {
                if !state.cores.iter().any(|known| known.ptr_eq(&core)) {
                    state.cores.push(core);
                }
            }
        }
    }

    /// Waits for cores to be adopted.
    fn take(&self) -> Option<(Vec<Weak<Core>>, u64)> {
        let mut state = unpoisoned(self.state.lock());
        state.parked = true;
        let mut state = unpoisoned(self.changed.wait_while(state, |state| state.cores.is_empty() && !state.stopped));
        state.parked = false;
        (!state.stopped).then(|| (std::mem::take(&mut state.cores), self.version.load(Ordering::Relaxed)))
    }
}

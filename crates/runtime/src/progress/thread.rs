//! The progress thread, which moves asynchronous work while no thread of the program waits for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use tutti_sys::error::Result;
use tutti_sys::fork::Singleton;
use tutti_sys::thread::{spawn, unpoisoned};
use tutti_transport::shm::notifier::Notifier;

use super::state::{CommunicatorState, drive};
use crate::waiting::WaitPolicy;

/// The thread, which starts with the first asynchronous call and ends when this is dropped.
#[derive(Default)]
pub struct ProgressThread(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Counts changes to the list, so that the thread notices them without the lock.
    version: AtomicU64,
}

#[derive(Default)]
struct Queue {
    states: Vec<Weak<CommunicatorState>>,
    thread: Option<JoinHandle<()>>,
    rest: Rest,
    stopped: bool,
}

/// What the thread is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Rest {
    #[default]
    Working,
    /// It wakes by itself within [`DOZE`].
    Dozing,
    Parked,
}

/// When the thread is to take work over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Now,
    /// Within [`DOZE`]. A program often waits for short work sooner than that, and waking the thread would cost more
    /// than the work.
    Soon,
}

/// How long the thread waits for more work before it needs waking.
const DOZE: Duration = Duration::from_millis(1);

fn is_unattended(state: &CommunicatorState) -> bool {
    state.in_background.load(Ordering::Relaxed) && state.drivers.load(Ordering::Relaxed) == 0
}

impl ProgressThread {
    /// The one that this process's communicators share.
    pub fn get() -> Arc<Self> {
        static CURRENT: Singleton<ProgressThread> = Singleton::new();
        CURRENT.get_or_create(|| Ok(Self::default())).expect("no thread is started yet")
    }

    /// Has the thread drive `state` for as long as it has background work and no other driver.
    pub fn adopt(&self, state: &Arc<CommunicatorState>, notifier: &Notifier, urgency: Urgency) -> Result<()> {
        let mut queue = unpoisoned(self.0.queue.lock());
        if queue.thread.is_none() {
            let shared = self.0.clone();
            queue.thread = Some(spawn("tutti-progress", move || shared.serve())?);
        }
        if !queue.states.iter().any(|known| known.as_ptr() == Arc::as_ptr(state)) {
            queue.states.push(Arc::downgrade(state));
        }
        self.0.version.fetch_add(1, Ordering::Relaxed);
        let rest = queue.rest;
        drop(queue);
        match rest {
            Rest::Working => notifier.notify(),
            Rest::Dozing if urgency == Urgency::Soon => {}
            Rest::Dozing | Rest::Parked => self.0.changed.notify_one(),
        }
        Ok(())
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let mut queue = unpoisoned(self.0.queue.lock());
        queue.stopped = true;
        let thread = queue.thread.take();
        drop(queue);
        self.0.changed.notify_one();
        thread.map(JoinHandle::join);
    }
}

impl Shared {
    fn serve(&self) {
        while let Some((adopted, version)) = self.take() {
            // A state is let go as soon as it is done or has another driver, who hands it back if work remains.
            let mut states: Vec<_> = adopted.iter().filter_map(Weak::upgrade).collect();
            states.retain(|state| is_unattended(state));
            while !states.is_empty() && self.version.load(Ordering::Relaxed) == version {
                let driven: Vec<&CommunicatorState> = states.iter().map(Arc::as_ref).collect();
                let changed =
                    || self.version.load(Ordering::Relaxed) != version || !driven.iter().all(|it| is_unattended(it));
                drive(&driven, WaitPolicy::Background, None, changed);
                states.retain(|state| is_unattended(state));
            }
            let mut queue = unpoisoned(self.queue.lock());
            for state in states.iter().map(Arc::downgrade) {
                if !queue.states.iter().any(|known| known.ptr_eq(&state)) {
                    queue.states.push(state);
                }
            }
        }
    }

    /// Waits for states to be adopted.
    fn take(&self) -> Option<(Vec<Weak<CommunicatorState>>, u64)> {
        let mut queue = unpoisoned(self.queue.lock());
        let is_idle = |queue: &mut Queue| queue.states.is_empty() && !queue.stopped;
        queue.rest = Rest::Dozing;
        let (mut queue, _) = unpoisoned(self.changed.wait_timeout_while(queue, DOZE, is_idle));
        queue.rest = Rest::Parked;
        let mut queue = unpoisoned(self.changed.wait_while(queue, is_idle));
        queue.rest = Rest::Working;
        (!queue.stopped).then(|| (std::mem::take(&mut queue.states), self.version.load(Ordering::Relaxed)))
    }
}

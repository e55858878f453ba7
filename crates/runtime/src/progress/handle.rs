//! The program's reference to a communicator. Dropping the last one closes and leaves it.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tutti_settings::Settings;
use tutti_sys::error::Result;

use super::exit;
use super::state::CommunicatorState;
use super::thread::{ProgressThread, Urgency};
use crate::export::Export;
use crate::group::Group;
use crate::inspector::Inspector;
use crate::meter::Meter;

/// What the program's communicators and requests hold. The progress thread holds only the state, so the rank leaves at
/// the moment when the program lets go.
pub struct Handle {
    state: ManuallyDrop<Arc<CommunicatorState>>,
    progress: ManuallyDrop<Arc<ProgressThread>>,
    observers: ManuallyDrop<Observers>,
}

/// The threads that report on a communicator.
pub struct Observers {
    export: Option<Box<Export>>,
    _inspector: Option<Arc<Inspector>>,
}

impl Observers {
    /// A single rank has metrics only if it `is_first`, and so is the whole job.
    pub fn start(settings: &Arc<Settings>, group: Option<&Arc<Group>>, is_first: bool) -> Result<Self> {
        let inspector = group.map(|group| Inspector::adding(group, settings)).transpose()?;
        let export = if group.is_some() || is_first { Export::start(settings, group)? } else { None };
        Ok(Self { export: export.map(Box::new), _inspector: inspector })
    }
}

impl Handle {
    pub fn new(state: CommunicatorState, observers: Observers) -> Arc<Self> {
        let state = Arc::new(state);
        exit::enroll(&state);
        Arc::new(Self {
            state: ManuallyDrop::new(state),
            progress: ManuallyDrop::new(ProgressThread::get()),
            observers: ManuallyDrop::new(observers),
        })
    }

    /// Present if there are metrics.
    pub fn meter(&self) -> Option<&Arc<Meter>> {
        self.observers.export.as_ref()?.meter.as_ref()
    }

    /// Gives the background work, if there is any, to the progress thread.
    pub fn hand_over(&self, urgency: Urgency) {
        if let Some(group) = &self.group
            && self.in_background.load(Ordering::Relaxed)
            && let Err(error) = self.progress.adopt(self, group.shm.memory.notifier(), urgency)
        {
            self.step(|_| Err(error));
        }
    }
}

impl Deref for Handle {
    type Target = Arc<CommunicatorState>;

    #[inline(always)]
    fn deref(&self) -> &Arc<CommunicatorState> {
        &self.state
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // In a forked child the communicator is the parent's, and so are the threads and descriptors behind it.
        if self.is_ours() {
            exit::withdraw(self);
            // A rank that panics will not make the calls that its peers need to get to its work.
            if !std::thread::panicking() {
                self.close(None);
            }
            self.leave();
            // SAFETY: the fields are not used again.
            unsafe {
                ManuallyDrop::drop(&mut self.observers);
                ManuallyDrop::drop(&mut self.state);
                ManuallyDrop::drop(&mut self.progress);
            }
        }
    }
}

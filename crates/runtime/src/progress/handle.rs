//! The program's reference to a communicator. Dropping the last one closes and leaves it.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::exit;
use super::state::CommunicatorState;
use super::thread::{ProgressThread, Urgency};

/// What the program's communicators and requests hold. The progress thread holds only the state, so the rank leaves at
/// the moment when the program lets go.
pub struct Handle {
    state: ManuallyDrop<Arc<CommunicatorState>>,
    progress: ManuallyDrop<Arc<ProgressThread>>,
}

impl Handle {
    pub fn new(state: CommunicatorState) -> Arc<Self> {
        let state = Arc::new(state);
        exit::enroll(&state);
        Arc::new(Self { state: ManuallyDrop::new(state), progress: ManuallyDrop::new(ProgressThread::get()) })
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
                ManuallyDrop::drop(&mut self.state);
                ManuallyDrop::drop(&mut self.progress);
            }
        }
    }
}

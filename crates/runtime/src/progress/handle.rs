//! The program's hold on a communicator.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::exit;
use super::state::Core;
use super::thread::ProgressThread;

/// What the program's communicators and requests hold. The progress thread holds only the core, so the rank leaves at
/// the moment when the program lets go.
pub struct Handle {
    core: ManuallyDrop<Arc<Core>>,
    progress: ManuallyDrop<Arc<ProgressThread>>,
}

impl Handle {
    pub fn new(core: Core) -> Arc<Self> {
        let core = Arc::new(core);
        exit::enroll(&core);
        Arc::new(Self { core: ManuallyDrop::new(core), progress: ManuallyDrop::new(ProgressThread::get()) })
    }

    /// Gives the background work, if there is any, to the progress thread.
    pub fn hand_over(&self) {
        if let Some(roster) = &self.roster
            && self.in_background.load(Ordering::Relaxed)
            && let Err(error) = self.progress.adopt(self, roster.shm.memory.bell())
        {
            self.step(|_| Err(error));
        }
    }
}

impl Deref for Handle {
    type Target = Arc<Core>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Core> {
        &self.core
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
                ManuallyDrop::drop(&mut self.core);
                ManuallyDrop::drop(&mut self.progress);
            }
        }
    }
}

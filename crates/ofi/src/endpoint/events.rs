//! An endpoint's event queue. The `efa` provider aborts the process on an error that it has no such queue to report to.

use std::io;
use std::ptr::null_mut;

use super::{Completion, Endpoint};
use crate::abi::{EqAttr, EqError, FI_WAIT_NONE, Roomy};

/// One in so many polls looks at it, since it is nearly always empty.
const POLLS_A_LOOK: u32 = 256;

impl Endpoint {
    /// # Safety
    /// The endpoint must be open, and not yet enabled.
    pub(super) unsafe fn bind_event_queue(&mut self) -> io::Result<()> {
        let library = self.offer.library;
        // SAFETY: all zeros are the defaults of the attributes, and the queue is bound only once it is open.
        unsafe {
            let mut queue: Roomy<EqAttr> = std::mem::zeroed();
            queue[0].wait_obj = FI_WAIT_NONE;
            let opened = ((*(*self.fabric).ops).eq_open)(self.fabric, queue.as_mut_ptr(), &mut self.eq, null_mut());
            library.check(opened, "open an event queue")?;
            library.check(((*(*self.ep).fid.ops).bind)(self.ep.cast(), self.eq.cast(), 0), "bind an event queue")
        }
    }

    /// Now and then, an error that the provider has put there.
    #[inline]
    pub(super) fn poll_events(&mut self) -> Option<Completion> {
        self.polls = self.polls.wrapping_add(1);
        if self.eq.is_null() || !self.polls.is_multiple_of(POLLS_A_LOOK) {
            return None;
        }
        // SAFETY: the queue is open, and writes at most one entry.
        let failure = unsafe {
            let mut failure: Roomy<EqError> = std::mem::zeroed();
            (((*(*self.eq).ops).readerr)(self.eq, failure.as_mut_ptr(), 0) > 0).then_some(failure)?
        };
        let error = self.offer.library.error(failure[0].err.saturating_abs(), "go on with an endpoint");
        Some(Completion { token: Completion::UNKNOWN, outcome: Err(error) })
    }
}

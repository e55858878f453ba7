//! The end of a port.

use std::time::{Duration, Instant};

use super::{Context, Port, close};
use crate::abi::{FI_MR_ENDPOINT, FI_PROGRESS_MANUAL};

/// How long receives that have begun get to finish.
const PATIENCE: Duration = Duration::from_millis(100);

impl Port {
    /// Before 1.18, closing a `tcp` endpoint in the midst of a long message frees that transfer twice, and crashes.
    fn is_fragile(&self) -> bool {
        // SAFETY: the description is this port's own, with all its attributes.
        let moves_only_when_polled = unsafe { (*(*self.offer.info).domain_attr).data_progress } == FI_PROGRESS_MANUAL;
        self.offer.library.is_before(1, 18) && self.offer.core() == "tcp" && moves_only_when_polled
    }

    fn receives(&self) -> impl Iterator<Item = *mut Context> {
        // SAFETY: the provider writes only the scratch of a context.
        self.contexts.iter().copied().filter(|&context| unsafe { (*context).is_receiving })
    }

    /// Cancels the receives that have not begun, and says whether the others have ended in time.
    fn end_receives(&mut self) -> bool {
        // SAFETY: there are receives only on an open endpoint, which has been lent these contexts.
        self.receives().for_each(|context| _ = unsafe { ((*(*self.ep).ops).cancel)(self.ep.cast(), context.cast()) });
        let start = Instant::now();
        while self.receives().next().is_some() {
            if start.elapsed() > PATIENCE || self.poll(&mut Vec::new()).is_err() {
                return false;
            }
        }
        true
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if self.is_fragile() && !self.end_receives() {
            // It stays open, but nothing polls it again, so it touches no buffer.
            return;
        }
        // SAFETY: each object is closed once, after those that use it, and contexts are freed only if the provider has
        // let go of them.
        unsafe {
            // Operations hold on to their regions, but an endpoint does not close while regions are bound to it.
            if self.mr_mode & FI_MR_ENDPOINT != 0 {
                self.regions.retain(|region| !close(region.mr()));
            }
            let is_closed = close(self.ep);
            self.regions.iter().for_each(|region| _ = close(region.mr()));
            _ = [close(self.cq), close(self.av), close(self.domain), close(self.fabric)];
            self.contexts.iter().filter(|_| is_closed).for_each(|&context| drop(Box::from_raw(context)));
        }
    }
}

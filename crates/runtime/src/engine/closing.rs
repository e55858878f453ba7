//! The engine's part in [leaving](crate::progress).

use tutti_sys::error::{Error, Result};

use super::Engine;

impl Engine {
    /// Cancels the receives that nothing has matched, and takes no more work from the program. The rest goes on.
    pub fn close(&mut self) -> Result<bool> {
        if std::mem::replace(&mut self.is_closed, true) {
            return Ok(false);
        }
        let Some(p2p) = &mut self.p2p else { return Ok(false) };
        // A message that has come already is still received.
        while p2p.poll(&self.collectives.policy, &mut self.links)?[0] {}
        p2p.own.close(&Error::closed());
        self.links.wake_peers();
        Ok(true)
    }

    /// Starts the timeout of the sends that are complete for their callers, but have yet to leave this rank.
    pub fn deliver_copies(&mut self) -> Result<bool> {
        self.p2p.iter_mut().for_each(|p2p| p2p.own.time_copies());
        Ok(false)
    }

    /// Whether the rank may go without a loss to its peers, or has waited as long as its timeout for their hosts.
    pub fn has_delivered(&mut self) -> bool {
        let is_busy = if self.is_closed { self.has_own_work() } else { self.has_copies() };
        if is_busy {
            return false;
        }
        // In a communicator that is not closed, the exit abandons another thread's call in any case.
        if self.collectives.is_running() || self.is_acknowledged() {
            return true;
        }
        // A peer that is leaving too may be waiting until this rank has read its messages.
        self.open_p2p();
        let Some(lingered) = self.lingering_since.age() else {
            self.lingering_since.mark();
            return false;
        };
        lingered >= self.timeout.get()
    }

    /// The GPU proxy's messages do not count, since the GPU engine waits for those.
    fn has_own_work(&self) -> bool {
        self.collectives.is_running() || !self.queue.is_empty() || self.p2p.as_ref().is_some_and(|it| !it.own.is_idle())
    }

    /// Whether all that was sent has reached the other hosts.
    pub fn is_acknowledged(&mut self) -> bool {
        self.links.is_acknowledged()
    }

    /// The error of the first message that failed because its peer was lost.
    pub fn first_lost_peer(&self) -> Option<Error> {
        self.p2p.as_ref()?.own.first_loss.clone()
    }

    pub fn flush_trace(&mut self) {
        self.trace.iter_mut().for_each(|trace| trace.flush());
    }

    /// Ends an idle engine.
    pub fn leave(&mut self) {
        self.end_stall();
        self.trace.iter_mut().for_each(|trace| trace.settle(0));
        self.flush_trace();
        self.links.hang_up();
    }
}

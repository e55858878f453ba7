//! The proxy thread of one rank and communicator. It moves the kernels' data through host memory, opens the gate of a
//! gated kernel, and stops the kernels when the communicator fails.
//!
//! While a kernel may be waiting for it, it makes no call into CUDA: another thread could be holding the driver's lock
//! until that kernel ends.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use tutti_runtime::{Communicator, Error, Result};

use crate::diagnosis::{Diagnosis, PEER_GRACE, TICK, waits};
use crate::engine::Engine;
use crate::hold::Grace;
use crate::staging::HostStaging;

/// How long it sleeps when something may need it soon.
const DOZE: Duration = Duration::from_millis(1);

pub struct Proxy {
    engine: Arc<Engine>,
    communicator: Communicator,
    staging: HostStaging,
    diagnosis: Diagnosis,
}

/// How long the proxy may sleep, if at all.
///
/// It polls whenever a kernel may need it, as NCCL's does. In training the host is far ahead of the GPU, so a kernel
/// starts long after it was queued. A graph wakes it too, but CUDA does not promise to do that before the kernel runs.
fn rest(needs_proxy: bool, has_work: bool, has_graphs: bool) -> Option<Duration> {
    match (needs_proxy, has_work, has_graphs) {
        (true, true, _) => None,
        (true, false, true) => Some(DOZE),
        _ => Some(TICK),
    }
}

impl Proxy {
    pub fn new(engine: Arc<Engine>, communicator: Communicator) -> Self {
        let diagnosis = Diagnosis::new(engine.clone(), communicator.clone());
        Self { engine, communicator, staging: HostStaging::default(), diagnosis }
    }

    /// Runs until `is_closed` is set and the kernels' data has left this rank. Set `is_closed` only after all kernels
    /// have ended.
    pub fn run(mut self, is_closed: &AtomicBool) -> Arc<Engine> {
        if let Err(error) = self.serve(is_closed) {
            self.handle_failure(error, is_closed);
        }
        self.engine.links.proxy_signals.outbox.iter().for_each(|signals| signals.proxied.store(0, Release));
        self.engine
    }

    fn serve(&mut self, is_closed: &AtomicBool) -> Result<()> {
        let engine = self.engine.clone();
        let mut inspected = Instant::now();
        let mut moved = Instant::now();
        let mut closed = None;
        loop {
            // These are read first, so that all that the ended kernels wrote is pumped before it counts as flushed.
            let is_closed = is_closed.load(Acquire);
            let flushes = engine.flushes_asked.load(Acquire);
            let is_busy = engine.is_busy() && !is_closed;
            self.staging.adopt(&engine.links);
            let now = Instant::now();
            if self.staging.pump(&engine.links, &self.communicator)? | self.open_gate() {
                moved = now;
            }
            let is_flushed = self.staging.laggards().next().is_none();
            if is_flushed {
                engine.flushes_done.store(flushes, Release);
            }
            if now >= inspected + TICK || is_closed || engine.is_stopped() {
                inspected = now;
                self.diagnosis.inspect(&self.staging, moved)?;
            }
            if is_closed && is_flushed {
                let has_waited = now >= *closed.get_or_insert(now) + PEER_GRACE;
                if has_waited || self.staging.is_heard(&engine.links) {
                    return Ok(());
                }
            }
            // Calls come in bursts, so it stays awake for a moment after the last.
            let has_work = is_busy || !is_flushed || now < moved + DOZE;
            match rest(engine.needs_proxy(), has_work, engine.has_graphs.load(Acquire) || is_closed) {
                Some(duration) => thread::park_timeout(duration),
                None => thread::yield_now(),
            }
        }
    }

    fn open_gate(&self) -> bool {
        let report = self.engine.report();
        let opens = report.gate.load(Acquire) == 0
            && waits(report, &report.stalls[0]).any(|(link, needed)| self.staging.progress(link) >= needed);
        if opens {
            report.gate.store(1, Release);
        }
        opens
    }

    /// Fails the communicator and all its launches, and then runs the [grace period](Grace) for their streams.
    fn handle_failure(&mut self, error: Error, is_closed: &AtomicBool) {
        let engine = &self.engine;
        let mut grace = Grace::new(self.communicator.fail(error));
        while !is_closed.load(Acquire) {
            // A gated kernel that has not yet seen the flag closes the gate once more.
            engine.stop();
            let flushes = engine.flushes_asked.load(Acquire);
            self.staging.adopt(&engine.links);
            engine.has_lost_data.fetch_or(self.staging.has_unsent(&engine.links), Release);
            engine.flushes_done.store(flushes, Release);
            grace.tick(&engine.hold, &self.communicator, engine.is_busy() || engine.has_graphs.load(Acquire));
            thread::park_timeout(if engine.is_busy() { DOZE } else { TICK });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_never_sleeps_while_a_launch_needs_it_and_never_polls_for_one_that_does_not() {
        for has_graphs in [false, true] {
            assert_eq!(rest(true, true, has_graphs), None);
            assert_eq!(rest(false, true, has_graphs), Some(TICK));
            assert!(rest(true, false, has_graphs).is_some());
        }
    }
}

//! The thread that looks after a rank's kernels: it relays for them, opens their gate, publishes their calls, and stops
//! them when the communicator fails.
//!
//! While a kernel may be waiting for it, it makes no call into CUDA: another thread could be holding the driver's lock
//! until that kernel ends.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use tutti_runtime::{Communicator, DeviceTrack, Error, ErrorKind, Result};

use crate::engine::Engine;
use crate::layout::{NAME_BITS, NEED_BITS, OVERRUN, STRAY, Stall};
use crate::relay::Relay;
use crate::{messages, unpoisoned};

/// How often it looks for faults.
const TICK: Duration = Duration::from_millis(20);
/// How long it polls after anything has happened, and how long it then sleeps at most while a kernel may need it.
const EAGER: Duration = Duration::from_millis(2);
const DOZE: Duration = Duration::from_millis(1);
/// How long it gives other monitors to copy signals, or to publish their calls.
pub const GRACE: Duration = Duration::from_millis(400);

pub struct Monitor {
    engine: Arc<Engine>,
    communicator: Communicator,
    track: DeviceTrack,
    relay: Relay,
    /// The numbers of the last collectives that it has published as begun and as finished.
    announced: u64,
    finished: u64,
    was_stalled: bool,
    /// For each channel, the wait that it was last seen in, and since when.
    stalls: Vec<(u64, Instant)>,
    /// A wait, how many of the ranks that it names had gone, and the kernel's beats when that was first seen.
    departures: (u64, usize, u64),
    /// When the relay or the gate last moved.
    moved: Instant,
}

impl Monitor {
    pub fn new(engine: Arc<Engine>, communicator: Communicator) -> Self {
        let (track, now) = (communicator.device_track(), Instant::now());
        let stalls = vec![(0, now); engine.terms.voices()];
        Self {
            engine,
            communicator,
            track,
            relay: Relay::default(),
            announced: 0,
            finished: 0,
            was_stalled: false,
            stalls,
            departures: (0, 0, 0),
            moved: now,
        }
    }

    /// Runs until `is_closed` and all work is done. Returns the engine, which no kernel uses any more.
    pub fn run(mut self, is_closed: &AtomicBool) -> Arc<Engine> {
        if let Err(error) = self.serve(is_closed) {
            self.communicator.fail(error);
            // A gated kernel that has not yet seen the flag closes the gate once more.
            let failed = Instant::now();
            while !is_closed.load(Acquire) || (self.engine.is_busy() && failed.elapsed() < GRACE) {
                self.engine.stop();
                thread::park_timeout(if self.engine.is_busy() { DOZE } else { TICK });
            }
            self.engine.stop();
        }
        self.engine.links.boxes.outbox.iter().for_each(|signals| signals.relayed.store(0, Release));
        let Self { engine, communicator, track, relay, .. } = self;
        drop((relay, track, communicator));
        while !engine.is_drained() {
            engine.report().gate.store(1, Release);
            thread::sleep(DOZE);
        }
        engine
    }

    fn serve(&mut self, is_closed: &AtomicBool) -> Result<()> {
        let engine = self.engine.clone();
        let (mut inspected, mut woken) = (Instant::now(), Instant::now());
        loop {
            // In this order, so that all that a finished launch wrote is pumped before it counts as flushed.
            let is_closed = is_closed.load(Acquire);
            let (latest, is_busy) = (engine.launched.load(Acquire), engine.is_busy());
            self.relay.adopt(&engine.links, engine.terms.voices());
            let now = Instant::now();
            if self.relay.pump(&engine.links, &self.communicator)? | self.open_gate() {
                (self.moved, woken) = (now, now);
            }
            if engine.is_called.load(Relaxed) && engine.is_called.swap(false, Acquire) {
                woken = now;
            }
            let is_done = !is_busy && self.relay.laggards().next().is_none();
            if is_done {
                engine.flushed.store(latest, Release);
            }
            if now >= inspected + TICK || is_closed || engine.is_stopped() {
                inspected = now;
                self.inspect()?;
            }
            if is_closed && is_done && (self.relay.is_heard(&engine.links) || woken.elapsed() > GRACE) {
                return Ok(());
            }
            let relays = engine.terms.is_gated || engine.terms.has_carried || !self.relay.is_empty();
            let is_needed = relays && (!is_done || now < woken + TICK || engine.has_graphs.load(Acquire));
            match now - woken {
                idle if is_needed && idle < EAGER => thread::yield_now(),
                idle if is_needed => thread::park_timeout((idle / 32).min(DOZE)),
                _ => thread::park_timeout(if is_closed { DOZE } else { TICK }),
            }
        }
    }

    /// What the strands of a stalled channel wait for, as a link's id and a count.
    fn waits(&self, stall: &Stall) -> impl Iterator<Item = (u32, u64)> {
        let waits = self.engine.report().waits.iter().take(stall.strands.load(Relaxed) as usize);
        let waits = waits.map(|wait| wait.load(Relaxed)).filter(|&wait| wait != 0);
        waits.map(|wait| ((wait >> NEED_BITS) as u32 - 1, wait % (1 << NEED_BITS)))
    }

    fn open_gate(&self) -> bool {
        let report = self.engine.report();
        let opens = report.gate.load(Acquire) == 0
            && self.waits(&report.stalls[0]).any(|(link, needed)| self.relay.progress(link) >= needed);
        if opens {
            report.gate.store(1, Release);
        }
        opens
    }

    fn peer(&self, link: u32) -> usize {
        self.engine.links.mate_of(link).or(self.relay.peer(link)).unwrap_or(self.engine.rank) as usize
    }

    fn publish(&mut self) {
        let (report, names) = (self.engine.report(), unpoisoned(self.engine.names.lock()));
        let finished = report.finished_call.load(Acquire);
        // Block 0 alone keeps the history, and another may meet a fault in a call that block 0 never reaches.
        let records = report.history.iter().chain([&report.fault_record]);
        let begun = records.filter_map(|record| names.read(record.load(Relaxed)));
        let mut fresh: Vec<_> = begun.filter(|call| call.0 > self.announced).collect();
        fresh.sort_unstable_by_key(|call| call.0);
        for (sequence, signature) in fresh {
            self.track.announce(sequence, signature);
            self.announced = sequence;
        }
        if std::mem::replace(&mut self.finished, finished) != finished {
            self.track.finished(finished);
        }
    }

    fn inspect(&mut self) -> Result<()> {
        let is_stopped = self.engine.is_stopped();
        self.publish();
        if is_stopped {
            return Err(self.diagnose());
        }
        self.communicator.error().map_or(Ok(()), Err)?;
        let (engine, now) = (self.engine.clone(), Instant::now());
        let report = engine.report();
        let mut longest: Option<(&Stall, Instant)> = None;
        for (stall, seen) in report.stalls.iter().zip(&mut self.stalls) {
            let is_open = engine.terms.is_gated && report.gate.load(Acquire) != 0;
            let token = if is_open { 0 } else { stall.token.load(Acquire) };
            if token != seen.0 {
                *seen = (token, now);
            } else if token != 0 && now >= seen.1 + TICK && longest.is_none_or(|(_, since)| seen.1 < since) {
                longest = Some((stall, seen.1));
            }
        }
        let (since, record, peers): (_, _, Vec<_>) = match longest {
            Some((stall, since)) => (
                since.max(self.moved),
                stall.record.load(Relaxed),
                self.waits(stall).map(|it| self.peer(it.0)).collect(),
            ),
            None => (self.moved, 0, self.relay.laggards().collect()),
        };
        if longest.is_some_and(|(stall, _)| self.may_be_stale(stall, &peers)) {
            return Ok(());
        }
        let is_stalled = now >= since + TICK && (longest.is_some() || !peers.is_empty());
        let was_stalled = std::mem::replace(&mut self.was_stalled, is_stalled);
        if !is_stalled {
            // Saying it again tells the ranks that wait for this one that it is getting on.
            if was_stalled || self.announced > self.finished {
                self.track.finished(self.finished);
            }
            return Ok(());
        }
        self.track.stalled(since, Some(record >> NAME_BITS).filter(|&sequence| sequence > 0), &peers)
    }

    /// A kernel that has lost the GPU to another process may not yet have seen what a peer sent before it went.
    fn may_be_stale(&mut self, stall: &Stall, peers: &[usize]) -> bool {
        let gone = peers.iter().filter(|&&peer| self.track.has_gone(peer)).count();
        let (token, beats) = (stall.token.load(Acquire), stall.beats.load(Acquire));
        if (token, gone) != (self.departures.0, self.departures.1) {
            self.departures = (token, gone, beats);
        }
        // The first new report may be of a look that came before.
        gone > 0 && !self.engine.terms.is_gated && beats.wrapping_sub(self.departures.2) < 2
    }

    /// Why the kernel has stopped itself, or else why it was stopped.
    fn diagnose(&self) -> Error {
        let (report, rank) = (self.engine.report(), self.engine.rank);
        let (fault, record) = (report.fault.load(Acquire), report.fault_record.load(Relaxed));
        let (peer, call) = (self.peer((fault >> 8) as u32), unpoisoned(self.engine.names.lock()).read(record));
        if fault == OVERRUN {
            return Error::new(ErrorKind::System, format!("the GPU kernel of rank {rank} was given too few passes"));
        }
        if fault % 256 == STRAY && call.is_none() {
            let [wanted, sent] = report.fault_headers.each_ref().map(|header| messages::describe(header.load(Relaxed)));
            let message = format!("rank {peer} sent {sent}, but rank {rank} was to receive {wanted}");
            return Error::blaming(peer, ErrorKind::Mismatch, message);
        }
        // The peer's monitor will soon publish its call, or the cause for which it left.
        let start = Instant::now();
        // Ranks on other hosts are asked only about a wait that has lasted.
        let since = start.checked_sub(GRACE / 4).unwrap_or(start);
        while start.elapsed() < 2 * GRACE {
            let found = self.track.stalled(since, call.map(|call| call.0), &[peer]).err();
            if let Some(error) = self.communicator.error().or(found) {
                return error;
            }
            thread::sleep(DOZE);
        }
        match call.filter(|_| fault % 256 == STRAY) {
            Some((sequence, call)) => {
                let message = format!(
                    "GPU collective number {sequence} differs: rank {rank} called {call}, but rank {peer} sent data of another call"
                );
                Error::blaming(peer, ErrorKind::Mismatch, message)
            }
            None => Error::blaming(peer, ErrorKind::PeerLost, format!("rank {peer} gave up a call on its GPU")),
        }
    }
}

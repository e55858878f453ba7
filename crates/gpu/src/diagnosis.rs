//! Publishes a rank's GPU calls and what its kernel waits for, so that faults are found and named as on the host.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use tutti_runtime::{Communicator, DeviceCallLog, Error, ErrorKind, Result};

use crate::engine::Engine;
use crate::layout::{NAME_BITS, NEED_BITS, OVERRUN, Report, STRAY, Stall};
use crate::staging::HostStaging;
use crate::{messages, unpoisoned};

/// How often the proxy looks for faults.
pub const TICK: Duration = Duration::from_millis(20);
/// How long it gives other proxies to copy signals, or to publish their calls.
pub const PEER_GRACE: Duration = Duration::from_millis(400);

/// What the op queues of a stalled channel wait for, as a link's id and a count.
pub fn waits(report: &Report, stall: &Stall) -> impl Iterator<Item = (u32, u64)> {
    let waits = report.waits.iter().take(stall.op_queues.load(Relaxed) as usize);
    let waits = waits.map(|wait| wait.load(Relaxed)).filter(|&wait| wait != 0);
    waits.map(|wait| ((wait >> NEED_BITS) as u32 - 1, wait % (1 << NEED_BITS)))
}

/// A wait in which some of the awaited ranks have gone.
#[derive(Default)]
struct Departures {
    token: u64,
    gone: usize,
    /// The value of [`Stall::beats`] when that was first seen.
    beats: u64,
}

pub struct Diagnosis {
    engine: Arc<Engine>,
    communicator: Communicator,
    track: DeviceCallLog,
    /// The numbers of the last collectives that it has published as begun and as finished.
    announced: u64,
    finished: u64,
    was_stalled: bool,
    /// For each channel, the wait that it was last seen in, and since when.
    stalls: Vec<(u64, Instant)>,
    departures: Departures,
}

impl Diagnosis {
    pub fn new(engine: Arc<Engine>, communicator: Communicator) -> Self {
        Self {
            stalls: vec![(0, Instant::now()); engine.config.signal_sets(engine.config.direct)],
            track: communicator.device_call_log(),
            engine,
            communicator,
            announced: 0,
            finished: 0,
            was_stalled: false,
            departures: Departures::default(),
        }
    }

    fn peer(&self, link: u32, staging: &HostStaging) -> usize {
        self.engine.links.local_peer_of(link).or(staging.peer(link)).unwrap_or(self.engine.rank) as usize
    }

    /// Publishes the calls that have begun, up to the one with the record `stuck`.
    ///
    /// The calls of a group run side by side, and the call log keeps only its last few. So none is published beyond the
    /// first that has not finished, unless the kernel is stuck in it.
    fn publish(&mut self, stuck: u64) {
        let report = self.engine.report();
        let names = unpoisoned(self.engine.names.lock());
        let finished = report.finished_call.load(Acquire);
        let records = report.history.iter().map(|record| record.load(Relaxed)).chain([stuck]);
        let numbers = self.announced + 1..=(finished + 1).max(stuck >> NAME_BITS);
        let mut fresh =
            Vec::from_iter(records.filter_map(|it| names.read(it)).filter(|call| numbers.contains(&call.0)));
        fresh.sort_unstable_by_key(|call| call.0);
        fresh.dedup_by_key(|call| call.0);
        for (sequence, signature) in fresh {
            self.track.announce(sequence, signature);
            self.announced = sequence;
        }
        if std::mem::replace(&mut self.finished, finished) != finished {
            self.track.finished(finished);
        }
    }

    /// Among the channels that have been in the same wait for a tick, the one in the earliest call. Also returns when
    /// that wait was first seen.
    fn stalled_channel(&mut self, now: Instant) -> Option<(usize, Instant)> {
        let report = self.engine.report();
        let is_open = self.engine.config.is_gated && report.gate.load(Acquire) != 0;
        for (stall, seen) in report.stalls.iter().zip(&mut self.stalls) {
            let token = if is_open { 0 } else { stall.token.load(Acquire) };
            if token != seen.0 {
                *seen = (token, now);
            }
        }
        let stalled = self.stalls.iter().enumerate().filter(|(_, (token, since))| *token != 0 && now >= *since + TICK);
        // Messages have the number zero, and come after the collectives.
        let call = |channel: usize| (report.stalls[channel].record.load(Relaxed) >> NAME_BITS).wrapping_sub(1);
        stalled.map(|(channel, &(_, since))| (channel, since)).min_by_key(|&(channel, since)| (call(channel), since))
    }

    /// Looks for faults, and returns the error with which the communicator must fail. `moved` is when the proxy last
    /// made progress.
    pub fn inspect(&mut self, staging: &HostStaging, moved: Instant) -> Result<()> {
        let engine = self.engine.clone();
        let report = engine.report();
        if engine.is_stopped() {
            self.publish(report.fault_record.load(Relaxed));
            return Err(self.explain_stop(staging));
        }
        let now = Instant::now();
        let stalled = self.stalled_channel(now).map(|(channel, since)| (&report.stalls[channel], since));
        let record = stalled.map_or(0, |(stall, _)| stall.record.load(Relaxed));
        self.publish(record);
        if let Some(error) = self.communicator.error() {
            return Err(error);
        }

        let since = stalled.map_or(moved, |(_, since)| since.max(moved));
        let peers: Vec<_> = match stalled {
            Some((stall, _)) => waits(report, stall).map(|(link, _)| self.peer(link, staging)).collect(),
            None => staging.laggards().collect(),
        };
        if stalled.is_some_and(|(stall, _)| self.may_be_stale(stall, &peers)) {
            return Ok(());
        }
        let is_stalled = now >= since + TICK && (stalled.is_some() || !peers.is_empty());
        let was_stalled = std::mem::replace(&mut self.was_stalled, is_stalled);
        if !is_stalled {
            // Publishing the same number again tells the ranks that wait for this one that it is making progress.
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
        let token = stall.token.load(Acquire);
        let beats = stall.beats.load(Acquire);
        if (token, gone) != (self.departures.token, self.departures.gone) {
            self.departures = Departures { token, gone, beats };
        }
        // Wait for two new reports, since the first may come from a poll made before the peer left.
        gone > 0 && !self.engine.config.is_gated && beats.wrapping_sub(self.departures.beats) < 2
    }

    /// Why the kernel has stopped itself, or else why it was stopped.
    fn explain_stop(&self, staging: &HostStaging) -> Error {
        let report = self.engine.report();
        let rank = self.engine.rank;
        let fault = report.fault.load(Acquire);
        let peer = self.peer((fault >> 8) as u32, staging);
        let call = unpoisoned(self.engine.names.lock()).read(report.fault_record.load(Relaxed));
        if fault == OVERRUN {
            return Error::new(ErrorKind::System, format!("the GPU kernel of rank {rank} was given too few passes"));
        }
        if fault % 256 == STRAY && call.is_none() {
            let [wanted, sent] = report.fault_headers.each_ref().map(|header| messages::describe(header.load(Relaxed)));
            let message = format!("rank {peer} sent {sent}, but rank {rank} was to receive {wanted}");
            return Error::blaming(peer, ErrorKind::Mismatch, message);
        }
        // The peer's proxy will soon publish its call, or the cause for which it left.
        let start = Instant::now();
        // Ranks on other hosts are asked only about a wait that has lasted.
        let since = start.checked_sub(PEER_GRACE / 4).unwrap_or(start);
        while start.elapsed() < 2 * PEER_GRACE {
            let found = self.track.stalled(since, call.map(|call| call.0), &[peer]).err();
            if let Some(error) = self.communicator.error().or(found) {
                return error;
            }
            std::thread::sleep(Duration::from_millis(1));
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

//! Lets an engine outside this crate publish its calls, and have its waits diagnosed as the host engine's are.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tutti_plan::Rank;
use tutti_sys::clock::now;
use tutti_sys::error::Result;
use tutti_sys::thread::unpoisoned;

use crate::diagnose::{Wait, Watchdog};
use crate::health::awaited::Awaited;
use crate::health::call_kind::CallKind;
use crate::health::call_log::{CallLog, Side};
use crate::progress::handle::Handle;
use crate::signature::Signature;
use crate::stall::Stall;

/// A rank's calls on device memory, numbered from one. Like a clone of the communicator, it keeps the rank in.
pub struct DeviceCallLog {
    state: Arc<Handle>,
    /// Also makes writers of the call log take turns.
    watchdog: Mutex<Option<Watchdog>>,
    stall: Mutex<Option<Stall>>,
}

impl DeviceCallLog {
    pub(crate) fn new(state: Arc<Handle>) -> Self {
        Self { state, watchdog: Mutex::default(), stall: Mutex::default() }
    }

    fn write(&self, change: impl FnOnce(&CallLog)) {
        if let Some(group) = self.state.group.as_ref().filter(|_| self.state.is_ours()) {
            let _turn = unpoisoned(self.watchdog.lock());
            let call_log = group.status_block().call_log(Side::Device);
            change(call_log);
        }
    }

    /// Publishes collective number `sequence`. Numbers may be skipped, and one that is not new is ignored.
    pub fn announce(&self, sequence: u64, call: Signature) {
        self.state.device_trace(|trace| trace.announce(sequence, call));
        self.write(|call_log| {
            if sequence > call_log.begun() {
                call_log.skip_to(sequence, call);
            }
        });
    }

    /// Says that the collectives up to number `sequence` are complete. A new number counts as progress, and ends
    /// the wait that `stalled` published.
    pub fn finished(&self, sequence: u64) {
        self.state.device_trace(|trace| trace.settle(sequence));
        self.end_stall();
        self.write(|call_log| {
            if sequence > call_log.finished() {
                call_log.finish(sequence);
                call_log.moved.mark();
                call_log.looked.clear();
            }
        });
    }

    fn end_stall(&self) {
        if let (Some(stall), Some(group)) = (unpoisoned(self.stall.lock()).take(), &self.state.group) {
            stall.end(group);
        }
    }

    /// The device engine does not say which way its messages go, so they count as receives.
    fn note_stall(&self, since: Instant, in_collective: Option<u64>, waits_for: &[usize]) {
        let Some(group) = &self.state.group else { return };
        let call = in_collective.and_then(|sequence| group.status_block().call_log(Side::Device).call(sequence));
        let kind = call.and_then(Signature::collective).map_or(CallKind::RECEIVE, CallKind::from);
        let blockers = waits_for.iter().map(|&peer| (peer as Rank, kind.into())).collect();
        let now = now();
        match &mut *unpoisoned(self.stall.lock()) {
            Some(stall) => stall.renew(group, now..now, blockers),
            none => {
                *none = Some(Stall::begin(group, now.saturating_sub(since.elapsed().as_nanos() as u64)..now, blockers))
            }
        }
    }

    /// Whether `peer` is a rank of this host that has left or died.
    pub fn has_gone(&self, peer: usize) -> bool {
        self.state.group.as_ref().and_then(|group| group.member(peer as Rank)).is_some_and(|member| member.is_out())
    }

    /// Reports that nothing has moved `since` then, in the collective of that number or else in sends and receives.
    /// If the wait cannot end, or has lasted too long, it fails the communicator and returns why. It does not block.
    pub fn stalled(&self, since: Instant, in_collective: Option<u64>, waits_for: &[usize]) -> Result<()> {
        let state = &self.state;
        if let Some(error) = state.failure() {
            return Err(error);
        }
        state.device_trace(|trace| trace.settle(0));
        let awaited = waits_for.iter().map(|&peer| Awaited::Step { with: peer as Rank }).collect();
        let wait = Wait {
            side: Side::Device,
            collective: in_collective,
            awaited,
            timeout: state.timeout.get(),
            proxied: Vec::new(),
            link_error: None,
        };
        let mut watchdog = unpoisoned(self.watchdog.lock());
        if watchdog.take_if(|watchdog| watchdog.since != since).is_some() {
            state.group.iter().for_each(|group| group.status_block().call_log(Side::Device).moved.mark());
            self.end_stall();
        }
        self.note_stall(since, in_collective, waits_for);
        let group = state.group.as_deref();
        let rank = group.map_or(0, |group| group.rank);
        let fault = watchdog.get_or_insert_with(|| Watchdog::new(since)).look(group, rank, &wait, &state.timeout);
        drop(watchdog);
        fault.map_or(Ok(()), |error| Err(state.interrupt(error)))
    }
}

//! Lets an engine outside this crate publish its calls, and have its waits diagnosed as the host engine's are.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tutti_plan::Rank;
use tutti_sys::error::Result;
use tutti_sys::thread::unpoisoned;

use crate::diagnose::{Vigil, Wait};
use crate::health::awaited::Awaited;
use crate::health::track::{Side, Track};
use crate::progress::handle::Handle;
use crate::signature::Signature;

/// A rank's calls on device memory, numbered from one. Like a clone of the communicator, it keeps the rank in.
pub struct DeviceTrack {
    core: Arc<Handle>,
    /// Also makes writers of the track take turns.
    vigil: Mutex<Option<Vigil>>,
}

impl DeviceTrack {
    pub(crate) fn new(core: Arc<Handle>) -> Self {
        Self { core, vigil: Mutex::default() }
    }

    fn write(&self, change: impl FnOnce(&Track)) {
        if let Some(roster) = self.core.roster.as_ref().filter(|_| self.core.is_ours()) {
            let (_turn, track) = (unpoisoned(self.vigil.lock()), roster.board().track(Side::Device));
            change(track);
        }
    }

    /// Publishes collective number `sequence`. Numbers may be skipped, and one that is not new is ignored.
    pub fn announce(&self, sequence: u64, call: Signature) {
        self.core.device_trace(|trace| trace.announce(sequence, call));
        self.write(|track| {
            if sequence > track.begun() {
                track.skip_to(sequence, call);
            }
        });
    }

    /// Says that the collectives up to number `sequence` are complete. A new number counts as progress, and ends
    /// the wait that `stalled` published.
    pub fn finished(&self, sequence: u64) {
        self.core.device_trace(|trace| trace.settle(sequence));
        self.write(|track| {
            if sequence > track.finished() {
                track.finish(sequence);
                track.moved.mark();
                track.looked.clear();
            }
        });
    }

    /// Whether `peer` is a rank of this host that has left or died.
    pub fn has_gone(&self, peer: usize) -> bool {
        self.core.roster.as_ref().and_then(|roster| roster.member(peer as Rank)).is_some_and(|member| member.is_out())
    }

    /// Reports that nothing has moved `since` then, in the collective of that number or else in sends and receives.
    /// If the wait cannot end, or has lasted too long, it fails the communicator and returns why. It does not block.
    pub fn stalled(&self, since: Instant, in_collective: Option<u64>, waits_for: &[usize]) -> Result<()> {
        let core = &self.core;
        core.failure().map_or(Ok(()), Err)?;
        core.device_trace(|trace| trace.settle(0));
        let awaited = waits_for.iter().map(|&peer| Awaited::Step { with: peer as Rank }).collect();
        let wait = Wait {
            side: Side::Device,
            collective: in_collective,
            awaited,
            timeout: core.timeout.get(),
            relayed: Vec::new(),
            breakage: None,
        };
        let mut vigil = unpoisoned(self.vigil.lock());
        if vigil.take_if(|vigil| vigil.since != since).is_some() {
            core.roster.iter().for_each(|roster| roster.board().track(Side::Device).moved.mark());
        }
        let roster = core.roster.as_deref();
        let rank = roster.map_or(0, |roster| roster.rank);
        let fault = vigil.get_or_insert_with(|| Vigil::new(since)).look(roster, rank, &wait, &core.timeout);
        drop(vigil);
        fault.map_or(Ok(()), |error| Err(core.interrupt(error)))
    }
}

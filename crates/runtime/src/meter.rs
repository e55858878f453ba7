//! Counts a rank's calls in one communicator, for its metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tutti_sys::clock::now;

use crate::call::{Status, Work};
use crate::check::RankInfo;
use crate::health::call_kind::CallKind;
use crate::health::call_log::Side;

/// For each kind of memory and of call: the calls, their bytes and their nanoseconds.
#[derive(Default)]
pub struct Meter([[[AtomicU64; 3]; CallKind::COUNT]; 2]);

/// One call that is to be counted when it has succeeded.
pub struct Measurement {
    meter: Arc<Meter>,
    kind: CallKind,
    /// Of the call, or of one element if it is a receive.
    bytes: usize,
    begun: AtomicU64,
}

/// A collective's bytes are those of the larger of this rank's input and output.
fn describe(work: &Work, rank_info: &RankInfo) -> (CallKind, usize) {
    match work {
        Work::Collective(call) => (call.collective.into(), rank_info.checked(call).map_or(0, |it| it.bytes(call))),
        Work::Send(_) => (CallKind::SEND, work.bytes()),
        Work::Receive(_) => (CallKind::RECEIVE, work.bytes()),
    }
}

impl Meter {
    fn add(&self, side: Side, kind: CallKind, bytes: usize, nanoseconds: u64) {
        for (total, amount) in self.0[side as usize][kind.index()].iter().zip([1, bytes as u64, nanoseconds]) {
            total.fetch_add(amount, Ordering::Relaxed);
        }
    }

    /// The calls, their bytes and their nanoseconds.
    pub fn totals(&self, side: Side, kind: CallKind) -> [u64; 3] {
        self.0[side as usize][kind.index()].each_ref().map(|total| total.load(Ordering::Relaxed))
    }

    /// Counts work that has been queued on a GPU. Its time is not known.
    pub fn count_on_device(&self, work: &Work, rank_info: &RankInfo) {
        let (kind, bytes) = describe(work, rank_info);
        self.add(Side::Device, kind, bytes, 0);
    }

    pub fn measure(self: &Arc<Self>, work: &Work, rank_info: &RankInfo) -> Measurement {
        let (kind, bytes) = match work {
            Work::Receive(room) => (CallKind::RECEIVE, room.data_type.size()),
            _ => describe(work, rank_info),
        };
        Measurement { meter: self.clone(), kind, bytes, begun: AtomicU64::new(0) }
    }
}

impl Measurement {
    pub fn begin(&self) {
        self.begun.store(now(), Ordering::Relaxed);
    }

    pub fn end(&self, status: Status) {
        let bytes = self.bytes * if self.kind == CallKind::RECEIVE { status.count } else { 1 };
        self.meter.add(Side::Host, self.kind, bytes, now() - self.begun.load(Ordering::Relaxed));
    }
}

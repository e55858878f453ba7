//! An algorithm that is given as proved schedules, such as those of a file.

use super::{Algorithm, Traits};
use crate::cost::{Counts, Load, Work};
use crate::{Form, Operand, Proved, Rank, Schedule, Task};

/// Schedules for one collective, number of ranks and root.
pub(super) struct Given {
    pub name: String,
    pub proved: Proved,
    pub traits: Traits,
    /// The most that any rank does of each kind of work.
    busiest: Tally,
    total: Tally,
}

/// A number of chunks: those in the element type, and those that are partial results.
type Chunks = [f64; 2];

/// The work of one segment.
#[derive(Clone, Copy, Default)]
struct Tally {
    sent: f64,
    received: f64,
    written: Chunks,
    /// What is written, counted once for each reader.
    delivered: Chunks,
    read: Chunks,
    local: f64,
}

impl Given {
    pub fn new(name: &str, proved: Proved) -> Self {
        let schedules = proved.schedules();
        let direct = Algorithm::direct();
        let is_direct =
            (0..).zip(schedules).all(|(rank, own)| *own == direct.schedule(&Task { rank, ..proved.task() }));
        let folds_in_rank_order = if proved.proof().is_in_rank_order { |_| true } else { |_| false };
        let is_neighbourly =
            (0..).zip(schedules).all(|(rank, own)| has_only_neighbours(own, rank, schedules.len() as u32));
        let traits = Traits { is_direct, is_neighbourly, folds_in_rank_order, ..Traits::UNKNOWN };

        let mut busiest = Tally::default();
        let mut total = Tally::default();
        for tally in schedules.iter().map(Tally::of) {
            busiest = busiest.combine(tally, f64::max);
            total = total.combine(tally, |sum, next| sum + next);
        }
        Self { name: name.into(), proved, traits, busiest, total }
    }

    pub fn counts(&self, load: Load) -> Counts {
        let chunk = load.share(self.proved.schedules()[0].chunks);
        Counts { hops: self.proved.proof().hops.into(), path: self.busiest.work(chunk), total: self.total.work(chunk) }
    }
}

/// Whether all its peers are next to `rank` on the ring of all ranks.
fn has_only_neighbours(schedule: &Schedule, rank: Rank, ranks: u32) -> bool {
    let is_neighbour = |peer: Rank| (peer + 1) % ranks == rank || (rank + 1) % ranks == peer;
    schedule.lanes.iter().flatten().flat_map(|round| &round.steps).all(|step| {
        let mut peers = step.sources.iter().chain(&step.destinations).filter_map(|operand| operand.peer());
        step.repeat_stride.peers == 0 && peers.all(is_neighbour)
    })
}

impl Tally {
    fn of(schedule: &Schedule) -> Self {
        let mut tally = Self::default();
        let is_link = |operand: &&Operand| operand.peer().is_some();
        let width = |operand: &Operand| usize::from(operand.form() == Form::Partial);
        for round in schedule.lanes.iter().flatten() {
            let repeat = f64::from(round.repeat);
            for step in &round.steps {
                let chunks = repeat * f64::from(step.span.len);
                for source in step.sources.iter().filter(is_link) {
                    tally.received += repeat;
                    tally.read[width(source)] += chunks;
                }
                let readers = step.destinations.iter().filter(is_link).count();
                if let Some(link) = step.destinations.iter().find(is_link) {
                    tally.sent += repeat * readers as f64;
                    tally.written[width(link)] += chunks;
                    tally.delivered[width(link)] += chunks * readers as f64;
                }
                if step.sources.len() > 1 || readers < step.destinations.len() {
                    tally.local += chunks;
                }
            }
        }
        tally
    }

    fn combine(self, other: Self, by: fn(f64, f64) -> f64) -> Self {
        let both = |ours: Chunks, theirs: Chunks| [by(ours[0], theirs[0]), by(ours[1], theirs[1])];
        Self {
            sent: by(self.sent, other.sent),
            received: by(self.received, other.received),
            written: both(self.written, other.written),
            delivered: both(self.delivered, other.delivered),
            read: both(self.read, other.read),
            local: by(self.local, other.local),
        }
    }

    fn work(&self, chunk: Load) -> Work {
        let bytes = |[narrow, wide]: Chunks| narrow * chunk.bytes + wide * chunk.wide();
        let sending = Work::fan_out(self.sent, bytes(self.written)).delivering(bytes(self.delivered));
        let receiving = Work::receive(bytes(self.read) / self.received.max(1.0)) * self.received;
        sending + receiving + Work::local(self.local * chunk.bytes)
    }
}

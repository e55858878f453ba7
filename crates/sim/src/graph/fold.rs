//! Lets a few turns of a repeated round stand for all. A ring of 100,000 ranks has 2 x 10^10 messages.

use tutti_plan::{Lane, Operand, Round, Schedule};

use super::Source;

/// The most turns that are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fold {
    /// Of a round with fixed peers. Its turns are alike, so merging them keeps every link's load.
    pub steady: u32,
    /// Of a lane whose peers change with each repeat. All members keep the same, evenly spaced, turns.
    pub striding: u32,
}

impl Fold {
    pub const NONE: Self = Self { steady: u32::MAX, striding: u32::MAX };

    /// The turns to keep of a round that starts at turn `first` of its lane's `total`, and how many each stands for.
    pub(super) fn turns(
        self,
        round: &Round,
        first: u32,
        total: u32,
    ) -> (impl ExactSizeIterator<Item = u32> + use<>, f32) {
        let drifts = round.steps.iter().any(|step| step.repeat_stride.peers != 0);
        let (first, total, most) = if drifts { (first, total, self.striding) } else { (0, round.repeat, self.steady) };
        let kept = u64::from(total.min(most));
        let all = u64::from(total);
        let [from, to] = [first, first + round.repeat].map(|turn| (u64::from(turn) * kept).div_ceil(all) as u32);
        ((from..to).map(move |at| (u64::from(at) * all / kept) as u32 - first), total as f32 / kept as f32)
    }
}

pub(super) fn total_turns(lane: &Lane) -> u32 {
    lane.iter().map(|round| round.repeat).sum()
}

/// A few members' schedules, from which to tell a graph's size before building it.
pub(crate) struct Census {
    samples: Vec<Schedule>,
    ranks: u32,
}

impl Census {
    pub fn new(source: &Source) -> Self {
        // Roots and ends are not typical, and an odd stride meets every place in a host.
        let ranks = source.host_map.ranks();
        let members = (1..(ranks - 1).max(2)).step_by((ranks as usize / 8) | 1);
        Self { samples: members.map(|member| source.schedule(member)).collect(), ranks }
    }

    pub fn chunks(&self) -> u32 {
        self.samples[0].chunks
    }

    pub fn has_stages(&self) -> bool {
        self.samples.iter().flat_map(|it| &it.lanes).flatten().any(|round| round.after.is_some())
    }

    /// About how many messages the graph has.
    pub fn messages(&self, fold: Fold) -> u64 {
        // A message between members has two ends in schedules.
        let halves = |operand: &Operand| match operand {
            Operand::Peer(..) => 1,
            Operand::Switch(..) => 2,
            _ => 0,
        };
        let mut sum = 0;
        for lane in self.samples.iter().flat_map(|schedule| &schedule.lanes) {
            let mut first = 0;
            let total = total_turns(lane);
            for round in lane {
                let operands = round.steps.iter().flat_map(|step| step.sources.iter().chain(&step.destinations));
                sum += operands.map(halves).sum::<u64>() * fold.turns(round, first, total).0.len() as u64;
                first += round.repeat;
            }
        }
        sum * u64::from(self.ranks) / (2 * self.samples.len() as u64)
    }
}

//! One segment of a group's schedules, as messages and what they wait for. It holds no sizes and no links.
//!
//! A link holds only a slice, so messages that meet in a step move together: a whole tree that folds and forwards
//! advances at one rate. Such a set of messages is a *stream*. It starts once all its steps' rounds have begun.

mod build;
mod fold;
mod walk;

use std::ops::{Add, Range};

pub(crate) use build::Source;
pub(crate) use fold::{Census, Fold};
pub(crate) use walk::Walk;

pub(crate) const NONE: u32 = u32::MAX;
/// The ends of messages that are not members.
pub(crate) const NVSWITCH: u32 = NONE - 1;
pub(crate) const FABRIC_SWITCH: u32 = NONE - 2;

#[derive(Clone, Copy, Default)]
pub(crate) struct Message {
    /// The sender and the receiver, and their steps.
    pub ends: [u32; 2],
    pub steps: [u32; 2],
    /// Its part of the buffer, over all the turns that it stands for.
    pub share: f32,
    /// How many turns in a row it [stands for](Fold).
    pub turns: f32,
    /// The messages that its sender posts before it in its round.
    pub queued: f32,
    pub lane: u8,
    /// How many messages its step receives, and passes on in it.
    pub inputs: u8,
}

/// One turn of one member's round.
#[derive(Clone)]
pub(crate) struct Round {
    pub steps: Range<u32>,
    /// The rounds that it waits for, in its lane and in another.
    pub waits: [u32; 2],
    /// For the last round of a lane, the first.
    pub lane_start: u32,
}

/// Lists of numbers, end to end.
#[derive(Default)]
pub(crate) struct Lists {
    starts: Vec<u32>,
    items: Vec<u32>,
}

impl Lists {
    /// Takes pairs of a list and an item, and keeps their order.
    pub fn new(lists: usize, pairs: impl Iterator<Item = (u32, u32)> + Clone) -> Self {
        let mut starts = vec![0; lists + 2];
        pairs.clone().for_each(|(list, _)| starts[list as usize + 2] += 1);
        (2..starts.len()).for_each(|at| starts[at] += starts[at - 1]);
        let mut items = vec![0; starts[lists + 1] as usize];
        for (list, item) in pairs {
            items[starts[list as usize + 1] as usize] = item;
            starts[list as usize + 1] += 1;
        }
        starts.pop();
        Self { starts, items }
    }

    pub fn len(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    pub fn of(&self, list: u32) -> &[u32] {
        &self.items[self.starts[list as usize] as usize..self.starts[list as usize + 1] as usize]
    }
}

#[derive(Default)]
pub(crate) struct Graph {
    pub messages: Vec<Message>,
    pub rounds: Vec<Round>,
    /// The round of each step that has links; a switch's step has none.
    pub round_of: Vec<u32>,
    stream_of: Vec<u32>,
    /// For each stream its messages, each after those that feed it, and the rounds of its steps.
    pub streams: Lists,
    joined: Lists,
    /// For each round, those that wait for it.
    followers: Lists,
    /// The streams by *level*, which is one more than that of any stream that they wait for.
    pub levels: Lists,
    /// The rounds in an order in which they can begin, each with the level of the streams that let it.
    begun: Vec<(u32, u32)>,
}

impl Graph {
    /// For each step, the longest chain of messages that ends in it. `length` compares chains.
    pub fn chains<T: Copy + Default + Add<Output = T>>(
        &self,
        hop: impl Fn(u32) -> T,
        length: impl Fn(&T) -> f64,
    ) -> Vec<T> {
        let longer = |one: T, other: T| if length(&other) > length(&one) { other } else { one };
        let mut steps = vec![T::default(); self.round_of.len()];
        let mut starts = vec![T::default(); self.rounds.len()];
        let mut begun = self.begun.iter().peekable();
        for level in 0..self.levels.len() {
            while let Some(&(round, _)) = begun.next_if(|&&(_, ready)| ready <= level) {
                let own = &self.rounds[round as usize];
                let mut start = T::default();
                for &awaited in own.waits.iter().filter(|&&awaited| awaited != NONE) {
                    let ends = self.rounds[awaited as usize].steps.clone().map(|step| steps[step as usize]);
                    start = ends.fold(longer(start, starts[awaited as usize]), longer);
                }
                starts[round as usize] = start;
                own.steps.clone().for_each(|step| steps[step as usize] = start);
            }
            for &message in self.levels.of(level).iter().flat_map(|&stream| self.streams.of(stream)) {
                let [sent, received] = self.messages[message as usize].steps.map(|step| step as usize);
                steps[received] = longer(steps[received], steps[sent] + hop(message));
            }
        }
        steps
    }
}

//! The receives that wait for a message, and the messages that wait for a receive.
//!
//! Both are sorted by what they are matched on, and then by age. So a match takes logarithmic time, in whatever order
//! messages come.

use std::collections::{BTreeMap, BTreeSet};

use super::{Envelope, UnexpectedMessage};
use crate::call::Incoming;
use crate::completion::Completion;

/// A receive's source and tag. Nothing stands for any.
type Pattern = (Option<usize>, Option<u32>);

/// The receives that nothing has matched yet.
#[derive(Default)]
pub struct PostedReceives {
    receives: BTreeMap<(Pattern, u64), (Incoming, Completion)>,
    posted: u64,
}

impl PostedReceives {
    pub fn is_empty(&self) -> bool {
        self.receives.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Incoming, Completion)> {
        self.receives.values()
    }

    pub fn push(&mut self, room: Incoming, done: Completion) {
        self.posted += 1;
        self.receives.insert(((room.from, room.tag), self.posted), (room, done));
    }

    /// Whether any receive names this source, or else any source.
    pub fn has_source(&self, from: Option<usize>) -> bool {
        self.receives.range(((from, None), 0)..).next().is_some_and(|(((first, _), _), _)| *first == from)
    }

    /// Removes the oldest receive that wants a message.
    pub fn take(&mut self, envelope: &Envelope) -> Option<(Incoming, Completion)> {
        let (from, tag) = (Some(envelope.from as usize), Some(envelope.tag));
        let oldest = |pattern| self.receives.range((pattern, 0)..=(pattern, u64::MAX)).next().map(|(&key, _)| key);
        let candidates = [(from, tag), (from, None), (None, tag), (None, None)].into_iter().filter_map(oldest);
        let key = candidates.min_by_key(|&(_, age)| age)?;
        self.receives.remove(&key)
    }

    /// Removes the receives whose source `is_wanted`.
    pub fn extract(&mut self, is_wanted: impl Fn(Option<usize>) -> bool) -> impl Iterator<Item = Completion> {
        self.receives.extract_if(.., move |((from, _), _), _| is_wanted(*from)).map(|(_, (_, done))| done)
    }
}

/// One sender's messages that came before their receives.
#[derive(Default)]
pub struct UnexpectedMessages {
    by_arrival: BTreeMap<u64, UnexpectedMessage>,
    by_tag: BTreeSet<(u32, u64)>,
}

impl UnexpectedMessages {
    pub fn is_empty(&self) -> bool {
        self.by_arrival.is_empty()
    }

    /// `arrival` orders the messages of all senders.
    pub fn insert(&mut self, arrival: u64, message: UnexpectedMessage) {
        self.by_tag.insert((message.envelope.tag, arrival));
        self.by_arrival.insert(arrival, message);
    }

    /// The arrival of the oldest message with this tag, or else with any.
    pub fn oldest(&self, tag: Option<u32>) -> Option<u64> {
        match tag {
            Some(tag) => self.by_tag.range((tag, 0)..=(tag, u64::MAX)).next().map(|&(_, arrival)| arrival),
            None => self.by_arrival.keys().next().copied(),
        }
    }

    pub fn remove(&mut self, arrival: u64) -> Option<UnexpectedMessage> {
        self.by_arrival.remove(&arrival).inspect(|message| _ = self.by_tag.remove(&(message.envelope.tag, arrival)))
    }

    /// Removes all messages, and gives them oldest first with their arrivals.
    pub fn drain(&mut self) -> impl Iterator<Item = (u64, UnexpectedMessage)> + use<> {
        std::mem::take(self).by_arrival.into_iter()
    }
}

//! The engine's part in finding stragglers: it says when it is [stalled](Stall), and by whom.

use std::ops::Range;

use tutti_sys::clock::now;

use super::Engine;
use crate::health::awaited::Awaited;
use crate::health::call_kind::CallKind;
use crate::stall::{Blockers, Stall};

/// How many unfinished messages a thread looks at before it yields. One that is about to sleep looks at all.
const FEW_MESSAGES: usize = 64;

impl Engine {
    /// For a thread that has `waited` that long, and is about to yield.
    pub fn note_stall(&mut self, waited: Range<u64>) {
        if self.stall.as_ref().is_none_or(|stall| stall.is_due(waited.end))
            && let Some(blockers) = self.blockers(FEW_MESSAGES)
        {
            self.update_stall(waited, blockers);
        }
    }

    /// For a thread that is about to sleep.
    pub(super) fn note_long_stall(&mut self) {
        let now = now();
        match self.blockers(usize::MAX) {
            Some(blockers) => self.update_stall(now..now, blockers),
            None => self.end_stall(),
        }
    }

    /// Says that something has moved. It reads the clock only if the rank was blocked, or if it `renews` its excuse.
    #[inline(always)]
    pub(super) fn note_movement(&mut self, renews: bool) {
        match &self.stall {
            Some(_) if !self.collectives.is_running() => self.end_stall(),
            Some(stall) if renews || stall.is_blocked() => {
                let now = now();
                self.update_stall(now..now, Blockers::new());
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub(super) fn end_stall(&mut self) {
        if let (Some(stall), Some(group)) = (self.stall.take(), &self.links.group) {
            stall.end(group);
        }
    }

    fn update_stall(&mut self, waited: Range<u64>, blockers: Blockers) {
        let Some(group) = &self.links.group else { return };
        match &mut self.stall {
            Some(stall) => stall.renew(group, waited, blockers),
            None => self.stall = Some(Box::new(Stall::begin(group, waited, blockers))),
        }
    }

    /// Nothing if the rank is not waiting. A message that the program has only posted is no wait.
    fn blockers(&mut self, most_messages: usize) -> Option<Blockers> {
        let mut blockers = self.collectives.blockers(&mut self.links);
        for message in self.p2p.iter().flat_map(|p2p| p2p.own.awaited_among(most_messages)) {
            let kind = if matches!(message, Awaited::Send { .. }) { CallKind::SEND } else { CallKind::RECEIVE };
            blockers.get_or_insert_default().extend(message.peer().map(|peer| (peer, kind.into())));
        }
        blockers
    }
}

//! The questions that a rank has put to one rank on another host, and the answers.

use std::time::{Duration, Instant};

use super::message::StatusReport;
use crate::health::snapshot::{ExitReason, StatusSnapshot};
use crate::health::whereabouts::Whereabouts;

/// The least time between two questions to one rank, if it has answered and if it has not.
const ASKING_PAUSES: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(500)];
/// A rank that has owed an answer for this long was stopped, or cut off.
const ABSENCE: Duration = Duration::from_secs(1);

/// The dealings with one rank about one communicator.
#[derive(Clone, Default)]
pub struct Contact {
    /// Its latest status report: when that was taken and when it came, and what it said.
    latest: Option<(u64, Instant, StatusSnapshot)>,
    /// When the last question that it answered was put, by [`tutti_sys::clock::now`].
    pub answered: u64,
    /// When the last question of all was put.
    asked: Option<Instant>,
    /// Since when it has owed an answer.
    pub owing: Option<Instant>,
    /// When it last answered after an absence.
    pub returned: Option<Instant>,
    /// What it last said of that, and when it was last asked.
    pub whereabouts: Option<Box<Whereabouts>>,
    asked_whereabouts: Option<Instant>,
}

impl Contact {
    /// How long ago it last spoke.
    pub fn quiet(&self) -> Option<Duration> {
        self.latest.as_ref().map(|(_, came, _)| came.elapsed())
    }

    /// What it last said, as that looks now.
    pub(super) fn snapshot(&self) -> Option<StatusSnapshot> {
        self.latest.as_ref().map(|(_, came, snapshot)| snapshot.clone().after(came.elapsed()))
    }

    /// Takes note of a question, unless it is too soon for another.
    pub(super) fn may_ask(&mut self) -> bool {
        let pause = ASKING_PAUSES[usize::from(self.owing.is_some())];
        if self.asked.is_some_and(|asked| asked.elapsed() < pause) {
            return false;
        }
        self.asked = Some(Instant::now());
        self.owing = self.owing.or(self.asked);
        true
    }

    /// The same for a question about its whereabouts. An answer from an earlier wait is forgotten.
    pub(super) fn may_ask_whereabouts(&mut self) -> bool {
        let since = self.asked_whereabouts.map_or(Duration::MAX, |asked| asked.elapsed());
        if since < ASKING_PAUSES[usize::from(self.owing.is_some())] * 2 {
            return false;
        }
        self.whereabouts.take_if(|_| since > 2 * ABSENCE);
        self.asked_whereabouts = Some(Instant::now());
        true
    }

    /// Takes note that the question which was put at that time has been answered.
    pub(super) fn note_answer(&mut self, question: u64) {
        self.answered = self.answered.max(question);
        if self.owing.take().is_some_and(|since| since.elapsed() >= ABSENCE) {
            self.returned = Some(Instant::now());
        }
    }

    pub(super) fn file(&mut self, StatusReport { taken, snapshot, .. }: StatusReport) {
        // Two connections may deliver out of order.
        if self.latest.as_ref().is_none_or(|&(known, ..)| known < taken) {
            let earlier = self.latest.take().map(|(.., snapshot)| snapshot).unwrap_or_default();
            let snapshot = snapshot.map_or_else(|| earlier.overtaken_by(ExitReason::Left), |snapshot| *snapshot);
            self.latest = Some((taken, Instant::now(), snapshot));
        }
    }
}

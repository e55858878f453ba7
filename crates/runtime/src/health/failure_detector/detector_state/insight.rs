//! Sends and answers the messages that [explain a job](Insight).

use std::ops::Range;

use tutti_sys::clock::now;
use tutti_sys::rank::WorldRank;

use super::{CommunicatorHealth, DetectorState};
use crate::health::call_kind::WaitingCall;
use crate::health::failure_detector::charges::Charge;
use crate::health::failure_detector::message::{Insight, Message};
use crate::health::report::ProcessReport;
use crate::health::status_block::HasStatusBlock;
use crate::health::whereabouts::Whereabouts;

impl DetectorState {
    /// Says that this rank was waiting for `peer` during `span`.
    pub fn charge(&mut self, context_id: u64, peer: WorldRank, call: WaitingCall, span: Range<u64>) {
        if !self.is_closed {
            self.charges.add(peer, Charge { context_id, call, span });
        }
    }

    /// As [`Whereabouts::ask`] does on one host.
    pub fn ask_whereabouts(&mut self, context_id: u64, peer: WorldRank, is_logged: bool) -> Option<Whereabouts> {
        if self.contact_mut(context_id, peer)?.may_ask_whereabouts() || is_logged {
            self.send_insight(peer, Insight::AskWhereabouts { context_id, is_logged });
        }
        self.contact_mut(context_id, peer)?.whereabouts.as_deref().cloned()
    }

    /// Returns the new survey's number.
    pub fn open_survey(&mut self) -> u64 {
        self.surveys_opened += 1;
        self.surveys.insert(self.surveys_opened, Vec::new());
        self.surveys_opened
    }

    pub fn ask_for_reports(&mut self, context_id: u64, peer: WorldRank, survey: u64, with_stacks: bool) {
        self.send_insight(peer, Insight::AskReports { context_id, survey, with_stacks });
    }

    pub fn take_answers(&mut self, survey: u64) -> Vec<(WorldRank, Vec<ProcessReport>)> {
        self.surveys.get_mut(&survey).map(std::mem::take).unwrap_or_default()
    }

    pub fn close_survey(&mut self, survey: u64) {
        self.surveys.remove(&survey);
    }

    pub(super) fn send_insight(&mut self, peer: WorldRank, insight: Insight) {
        if self.node.exit(peer).is_none() && !self.is_closed {
            self.outbox.push((peer, Message::Insight(insight)));
        }
    }

    pub(super) fn receive_insight(&mut self, peer: WorldRank, insight: Insight) {
        let health = |context_id| self.memberships.by_context_id.get(&context_id);
        match insight {
            Insight::Charges { sent, charges } => {
                let now = now();
                let to_own = self.charges.clock_of(peer, sent, now);
                for Charge { context_id, call, span } in charges {
                    if let Some(CommunicatorHealth { own, .. }) = health(context_id) {
                        own.status_block().charge(&own.process.arena, call, to_own(span.start)..to_own(span.end), now);
                    }
                }
            }
            Insight::AskWhereabouts { context_id, is_logged } => {
                if let Some(whereabouts) = health(context_id).and_then(|it| Whereabouts::ask(&it.own, is_logged)) {
                    self.send_insight(peer, Insight::Whereabouts { context_id, whereabouts });
                }
            }
            Insight::Whereabouts { context_id, whereabouts } => {
                if let Some(contact) = self.contact_mut(context_id, peer) {
                    contact.whereabouts = Some(Box::new(whereabouts));
                }
            }
            Insight::AskReports { context_id, survey, with_stacks } => {
                if let Some((_, ballot_box)) = health(context_id).and_then(|it| it.members.as_ref()) {
                    let reports = ProcessReport::of_members(ballot_box.members(), with_stacks);
                    self.send_insight(peer, Insight::Reports { survey, reports });
                }
            }
            Insight::Reports { survey, reports } => {
                if let Some(answers) = self.surveys.get_mut(&survey) {
                    answers.push((peer, reports));
                }
            }
        }
    }
}

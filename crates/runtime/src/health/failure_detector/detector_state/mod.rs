//! A rank's [`Node`], and what it knows of its communicators besides. It has no socket.

mod insight;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tutti_control::{Action, Ballot, Communicators, Decision, Event, Hosts, Node, Request, SharedMemory};
use tutti_plan::Rank;
use tutti_sys::clock::{Stopwatch, now};
use tutti_sys::error::{Error, Report};
use tutti_sys::rank::{RankMap, WorldRank};
use tutti_transport::shm::member::Member;

use super::charges::Charges;
use super::contact::Contact;
use super::message::{Insight, Message, StatusReport};
use crate::health::ballot_box::BallotBox;
use crate::health::report::ProcessReport;
use crate::health::snapshot::{ExitReason, StatusSnapshot};

/// How many communicators a rank still answers for after it has left them.
const REMEMBERED: usize = 64;

/// For how many a rank that is leaving says why it gave them up. A watch must take all that at once.
const LAST_WORDS: usize = 4;

/// A communicator of which this rank is a member.
struct CommunicatorHealth {
    own: Member,
    /// Absent until a split is complete.
    members: Option<(RankMap, BallotBox)>,
    contacts: HashMap<WorldRank, Contact>,
    /// How the program's call to shrink has ended, until the program takes that.
    shrunk: Option<Result<Decision, Report>>,
}

struct Memberships {
    by_context_id: HashMap<u64, CommunicatorHealth>,
    /// A label for the host of each rank of the job.
    hosts: Arc<[u32]>,
}

impl Memberships {
    fn members(&self, context_id: u64) -> &(RankMap, BallotBox) {
        self.by_context_id[&context_id].members.as_ref().expect("the node has been told the members")
    }
}

impl Communicators for Memberships {
    fn memory(&self, context_id: u64) -> impl SharedMemory {
        &self.members(context_id).1
    }

    fn hosts(&self, context_id: u64) -> Arc<Hosts> {
        let (rank_map, _) = self.members(context_id);
        Arc::new(Hosts::new((0..rank_map.size).map(|rank| self.hosts[rank_map.world_rank(rank).index()])))
    }
}

pub struct DetectorState {
    node: Node,
    stopwatch: Stopwatch,
    memberships: Memberships,
    /// This rank's last word in the communicators that it has left.
    left: VecDeque<(u64, StatusSnapshot)>,
    /// The questions and answers that are to be sent, and to whom.
    pub(super) outbox: Vec<(WorldRank, Message)>,
    charges: Charges,
    /// The surveys under way, by number, each with the answers that it has not taken yet.
    surveys: HashMap<u64, Vec<(WorldRank, Vec<ProcessReport>)>>,
    surveys_opened: u64,
    /// Whether the thread has ended. The rank must not vote after that, since its watchers would not hear of it.
    pub(super) is_closed: bool,
}

/// For the program's threads.
impl DetectorState {
    /// Joins a communicator whose members are not known yet. `epoch` counts the shrinks among its ancestors.
    pub fn enter(&mut self, context_id: u64, epoch: u32, own: Member) {
        let health = CommunicatorHealth { own, members: None, contacts: HashMap::new(), shrunk: None };
        self.memberships.by_context_id.insert(context_id, health);
        self.node.enter(context_id, epoch);
    }

    pub fn set_members(&mut self, context_id: u64, rank: Rank, rank_map: RankMap, ballot_box: BallotBox) {
        if let Some(health) = self.memberships.by_context_id.get_mut(&context_id) {
            health.members = Some((rank_map.clone(), ballot_box));
            self.node.set_members(context_id, rank, rank_map, self.stopwatch.elapsed());
        }
    }

    /// The status block must still be this rank's.
    pub fn leave(&mut self, context_id: u64) {
        let Some(health) = self.memberships.by_context_id.remove(&context_id) else { return };
        self.node.leave(context_id);
        if self.left.len() == REMEMBERED {
            self.left.pop_front();
        }
        self.left.push_back((context_id, StatusSnapshot::of(&health.own).ending_in(ExitReason::Left)));
    }

    /// Whether this rank is in no communicator.
    pub fn is_retired(&self) -> bool {
        self.memberships.by_context_id.is_empty()
    }

    /// Whether a new communicator of `epoch` can share the job. A rank that has been a suspect would be one there too.
    pub fn can_be_shared(&self, epoch: u32) -> bool {
        !self.is_closed && !self.node.has_suspects(epoch)
    }

    /// Asks the rank at `world_rank` for a status report, unless it has been asked lately.
    pub fn ask(&mut self, context_id: u64, world_rank: WorldRank) {
        self.node.inquire(world_rank, self.stopwatch.elapsed());
        let can_answer = self.node.exit(world_rank).is_none() && !self.is_closed;
        // The contact is made in any case, since it puts the rank among those that are known.
        if self.contact_mut(context_id, world_rank).is_some_and(|contact| can_answer && contact.may_ask()) {
            self.outbox.push((world_rank, Message::Ask(self.status_report(context_id))));
        }
    }

    /// How long the rank at `world_rank` has refused connections, if it does.
    pub fn refusing_for(&mut self, world_rank: WorldRank) -> Option<Duration> {
        self.node.refusing_for(world_rank, self.stopwatch.elapsed())
    }

    /// Whether any rank of `rank_map` is known to have left the job.
    pub fn knows_of_leaver(&self, rank_map: &RankMap) -> bool {
        self.node.leavers().any(|world_rank| rank_map.rank(world_rank).is_some())
    }

    pub fn contact(&self, context_id: u64, world_rank: WorldRank) -> Contact {
        let health = self.memberships.by_context_id.get(&context_id);
        health.and_then(|health| health.contacts.get(&world_rank)).cloned().unwrap_or_default()
    }

    /// All that is known of the rank at `world_rank`, as of now.
    pub fn snapshot(&mut self, context_id: u64, world_rank: WorldRank) -> Option<StatusSnapshot> {
        let health = self.memberships.by_context_id.get(&context_id)?;
        let mut snapshot = health.contacts.get(&world_rank).and_then(Contact::snapshot);
        if let Some((_, notice)) = self.node.revocation(context_id).filter(|&(rank, _)| rank == world_rank)
            && snapshot.as_ref().is_none_or(|snapshot| snapshot.cause.is_none())
        {
            snapshot = postcard::from_bytes(notice).ok();
        }
        match self.node.fate(context_id, world_rank, self.stopwatch.elapsed()) {
            Some(fate) if snapshot.as_ref().is_none_or(|snapshot| snapshot.exit_reason.is_none()) => {
                Some(snapshot.unwrap_or_default().overtaken_by(fate.into()))
            }
            _ => snapshot,
        }
    }

    /// The world ranks of which anything is known about the communicator: first those of which the worst is.
    pub fn known(&mut self, context_id: u64) -> Vec<WorldRank> {
        let Some(health) = self.memberships.by_context_id.get(&context_id) else { return Vec::new() };
        let revoker = self.node.revocation(context_id).map(|(world_rank, _)| world_rank);
        let lost = revoker.into_iter().chain(self.node.losses(context_id, self.stopwatch.elapsed()));
        let mut seen = HashSet::new();
        lost.chain(health.contacts.keys().copied()).filter(|&world_rank| seen.insert(world_rank)).collect()
    }

    /// Tells the communicator's other ranks that this one has given up, unless they are being told of another.
    pub fn revoke(&mut self, context_id: u64) {
        if let Some(snapshot) = self.status_report(context_id).snapshot {
            self.node.revoke(context_id, postcard::to_stdvec(&snapshot).expect("plain values encode"));
            // At once, since the rank may leave the communicator before the thread runs.
            self.tick();
        }
    }

    /// Starts the program's call to shrink.
    pub fn shrink(&mut self, context_id: u64, request: Request) {
        self.node.shrink(context_id, request, self.stopwatch.elapsed(), &self.memberships);
    }

    /// Makes that call end with `cause`.
    pub fn give_up(&mut self, context_id: u64, cause: Report) {
        self.node.give_up(context_id, cause, &self.memberships);
    }

    /// The ranks for which that call waits, if this rank leads.
    pub fn awaited(&self, context_id: u64) -> Vec<Rank> {
        self.node.awaited(context_id)
    }

    /// How that call has ended, once it has.
    pub fn take_shrunk(&mut self, context_id: u64) -> Option<Result<Decision, Report>> {
        match self.memberships.by_context_id.get_mut(&context_id) {
            Some(health) if health.shrunk.is_some() || !self.is_closed => health.shrunk.take(),
            _ => Some(Err(Error::closed().report())),
        }
    }

    /// A rank that this one should watch and does not yet.
    pub fn unwatched(&self) -> Option<WorldRank> {
        self.node.unwatched()
    }
}

/// For the detector's thread.
impl DetectorState {
    pub(super) fn new(world_rank: WorldRank, hosts: Arc<[u32]>, timeout: Duration) -> Self {
        Self {
            node: Node::new(world_rank, hosts.clone(), timeout, Duration::ZERO),
            stopwatch: Stopwatch::start(),
            memberships: Memberships { by_context_id: HashMap::new(), hosts },
            left: VecDeque::new(),
            outbox: Vec::new(),
            charges: Charges::default(),
            surveys: HashMap::new(),
            surveys_opened: 0,
            is_closed: false,
        }
    }

    /// Whether the thread has anything to send.
    pub(super) fn has_work(&self) -> bool {
        !self.outbox.is_empty() || self.node.has_actions() || self.charges.need_timer()
    }

    pub(super) fn handle(&mut self, event: Event) {
        self.node.handle(event, self.stopwatch.elapsed(), &self.memberships);
    }

    pub(super) fn receive(&mut self, peer: WorldRank, message: Message) {
        let (status_report, question) = match message {
            Message::Control(message) => return self.handle(Event::Received(peer, message)),
            Message::Insight(insight) => return self.receive_insight(peer, insight),
            Message::Ask(theirs) => {
                self.outbox.push((peer, Message::Tell(self.status_report(theirs.context_id), Some(theirs.taken))));
                (theirs, None)
            }
            Message::Tell(theirs, question) => (theirs, question),
        };
        self.handle(Event::Reached(peer));
        if let Some(contact) = self.contact_mut(status_report.context_id, peer) {
            contact.file(status_report);
            if let Some(question) = question {
                contact.note_answer(question);
            }
        }
    }

    /// Returns how long the thread may sleep, if there is a limit.
    pub(super) fn tick(&mut self) -> Option<Duration> {
        for (peer, charges) in self.charges.take_due(now()) {
            self.send_insight(peer, Insight::Charges { sent: 0, charges });
        }
        let for_charges = self.charges.due().map(|due| Duration::from_nanos(due.saturating_sub(now())));
        let now = self.stopwatch.elapsed();
        let for_node = self.node.tick(now, &self.memberships).map(|wake| wake.saturating_sub(now));
        for_node.into_iter().chain(for_charges).min().map(|sleep| sleep.min(Stopwatch::LONGEST_SLEEP))
    }

    pub(super) fn poll(&mut self) -> Option<Action> {
        self.node.poll()
    }

    pub(super) fn publish(&mut self, context_id: u64, ballot: &Ballot) {
        let members = self.memberships.by_context_id.get_mut(&context_id).and_then(|health| health.members.as_mut());
        if let Some(Err(error)) = members.map(|(_, ballot_box)| ballot_box.publish(ballot)) {
            self.give_up(context_id, error.report());
        }
    }

    pub(super) fn finish(&mut self, context_id: u64, outcome: Result<Decision, Report>) {
        if let Some(health) = self.memberships.by_context_id.get_mut(&context_id) {
            health.shrunk = Some(outcome);
        }
    }

    pub(super) fn has_passed_on_news(&self) -> bool {
        self.node.has_passed_on_news()
    }

    /// This rank's reports on the last few communicators that it has given up.
    pub(super) fn last_words(&self) -> Vec<StatusReport> {
        let context_ids = self.memberships.by_context_id.keys().chain(self.left.iter().rev().map(|(left, _)| left));
        let has_failed = |report: &StatusReport| report.snapshot.as_ref().is_some_and(|it| it.cause.is_some());
        context_ids.map(|&context_id| self.status_report(context_id)).filter(has_failed).take(LAST_WORDS).collect()
    }

    pub(super) fn say_goodbye(&mut self) {
        self.node.say_goodbye();
    }

    fn contact_mut(&mut self, context_id: u64, world_rank: WorldRank) -> Option<&mut Contact> {
        Some(self.memberships.by_context_id.get_mut(&context_id)?.contacts.entry(world_rank).or_default())
    }

    fn status_report(&self, context_id: u64) -> StatusReport {
        let taken = now();
        let current = self.memberships.by_context_id.get(&context_id).map(|health| StatusSnapshot::of(&health.own));
        let last_word = || self.left.iter().find(|(left, _)| *left == context_id).map(|(_, it)| it.clone());
        StatusReport { context_id, taken, snapshot: current.or_else(last_word).map(Box::new) }
    }
}

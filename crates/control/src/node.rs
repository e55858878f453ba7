//! One rank's control plane: its failure detector, its gossip, and an agreement for each communicator that shrinks.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tutti_sys::error::Report;
use tutti_sys::rank::{Rank, RankMap, WorldRank};

use crate::agreement::{self, Agreement, Hosts, Knowledge, Output, Request, SharedMemory};
use crate::facts::{Exit, Facts, Fate, News, Recorded};
use crate::gossip::Gossip;
use crate::message::{Action, Body, DialError, Event, Message};
use crate::watch::Watcher;
use crate::{Time, earlier};

/// What a driver knows of the communicators that its node has entered.
pub trait Communicators {
    /// The memory that this rank shares with a communicator's other members on its host.
    fn memory(&self, context_id: u64) -> impl SharedMemory;

    /// A communicator's ranks by host.
    fn hosts(&self, context_id: u64) -> Arc<Hosts>;
}

/// A communicator of which this rank is a member.
struct Membership {
    /// Absent until the split that makes it is complete.
    members: Option<(Rank, RankMap)>,
    epoch: u32,
    /// The first rank that is known to have given it up, and what that rank said.
    revocation: Option<(WorldRank, Vec<u8>)>,
    gossip: Option<Gossip>,
    agreement: Option<Box<Agreement>>,
}

/// One rank's state. See the [crate](crate) for the order of calls.
pub struct Node {
    own: WorldRank,
    size: u32,
    facts: Facts,
    watcher: Watcher,
    gossip: Gossip,
    communicators: BTreeMap<u64, Membership>,
    /// Those of them that have a revocation to spread or an agreement to serve, so that idle ones cost nothing.
    busy: Vec<u64>,
    actions: VecDeque<Action>,
}

impl Node {
    /// `hosts` has a label for each rank's host. A host may be silent for `timeout`.
    pub fn new(own: WorldRank, hosts: Arc<[u32]>, timeout: Duration, now: Time) -> Self {
        let size = hosts.len() as u32;
        Self {
            own,
            size,
            facts: Facts::default(),
            watcher: Watcher::new(own, hosts, timeout, now),
            gossip: Gossip::new(RankMap { size, world_ranks: Arc::default() }, own.0),
            communicators: BTreeMap::new(),
            busy: Vec::new(),
            actions: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Whether there is anything to do.
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    /// A rank that this one should watch and does not yet. Start-up waits until there is none.
    pub fn unwatched(&self) -> Option<WorldRank> {
        self.watcher.unwatched()
    }

    /// Joins a communicator whose members are not known yet. `epoch` counts the shrinks among its ancestors.
    ///
    /// This must come before any other rank can take this one for a member, since a rank that is asked about a
    /// communicator that it does not know answers that it has left.
    pub fn enter(&mut self, context_id: u64, epoch: u32) {
        let membership = Membership { members: None, epoch, revocation: None, gossip: None, agreement: None };
        self.communicators.insert(context_id, membership);
    }

    /// Says who they are, and that this rank is `rank` among them.
    pub fn set_members(&mut self, context_id: u64, rank: Rank, rank_map: RankMap, now: Time) {
        if let Some(membership) = self.communicators.get_mut(&context_id) {
            membership.members = Some((rank, rank_map));
            self.watcher.enter_epoch(membership.epoch, now);
        }
    }

    /// Leaves a communicator.
    pub fn leave(&mut self, context_id: u64) {
        self.communicators.remove(&context_id);
        self.busy.retain(|&busy| busy != context_id);
    }

    /// Whether it has handed on all that others must hear. A rank that is leaving waits a moment for that.
    pub fn has_passed_on_news(&self) -> bool {
        self.gossip.is_handed_on()
    }

    /// Tells the watchers that this rank is leaving. The driver then closes all connections, and drops the node.
    pub fn say_goodbye(&mut self) {
        self.watcher.say_goodbye(&mut self.actions);
    }

    /// What has become of `rank`, as far as a communicator is concerned.
    pub fn fate(&self, context_id: u64, rank: WorldRank, now: Time) -> Option<Fate> {
        let guess = || self.suspects(context_id, now).find(|&(suspect, _)| suspect == rank).map(|(_, fate)| fate);
        self.exit(rank).map(Fate::Gone).or_else(guess)
    }

    /// The ranks of the job that have died, in the order heard, and then those that a communicator suspects.
    pub fn losses(&self, context_id: u64, now: Time) -> impl Iterator<Item = WorldRank> {
        let death = |news: &News| if let News::Death(departure) = news { Some(departure.rank) } else { None };
        self.facts.news.iter().filter_map(death).chain(self.suspects(context_id, now).map(|(rank, _)| rank))
    }

    fn suspects(&self, context_id: u64, now: Time) -> impl Iterator<Item = (WorldRank, Fate)> {
        let epoch = self.communicators.get(&context_id).map_or(u32::MAX, |membership| membership.epoch);
        let silent = self.facts.suspects(self.own, epoch).map(|rank| (rank, Fate::Silent));
        silent.chain(self.watcher.vanished(now).map(|rank| (rank, Fate::Vanished)))
    }

    /// Whether a communicator of `epoch` takes any rank of the job to be silent.
    pub fn has_suspects(&self, epoch: u32) -> bool {
        self.facts.suspects(self.own, epoch).next().is_some()
    }

    /// How `rank` has gone, if there is proof that it has.
    pub fn exit(&self, rank: WorldRank) -> Option<Exit> {
        self.facts.departure(rank).map(|departure| departure.exit)
    }

    /// The ranks that are known to have said goodbye.
    pub fn leavers(&self) -> impl Iterator<Item = WorldRank> {
        self.facts.departures().filter(|departure| departure.exit == Exit::Left).map(|departure| departure.rank)
    }

    /// If `rank` refuses connections, asks those who may know why.
    pub fn inquire(&mut self, rank: WorldRank, now: Time) {
        self.watcher.inquire(rank, now, &self.facts, &mut self.actions);
    }

    /// How long `rank` has refused connections, if it does.
    pub fn refusing_for(&self, rank: WorldRank, now: Time) -> Option<Duration> {
        self.watcher.refusing_for(rank, now)
    }

    /// Tells a communicator's members that this rank has given it up, unless they are being told of another.
    pub fn revoke(&mut self, context_id: u64, notice: Vec<u8>) {
        self.note_revocation(context_id, self.own, notice);
    }

    /// The first rank that is known to have given a communicator up, and its notice.
    pub fn revocation(&self, context_id: u64) -> Option<(WorldRank, &[u8])> {
        let (rank, notice) = self.communicators.get(&context_id)?.revocation.as_ref()?;
        Some((*rank, notice))
    }

    /// Says whether this rank can pass it on now.
    fn note_revocation(&mut self, context_id: u64, rank: WorldRank, notice: Vec<u8>) -> bool {
        let Some(membership) = self.communicators.get_mut(&context_id) else { return false };
        membership.revocation.get_or_insert((rank, notice));
        let knows_members = membership.members.is_some();
        self.mark_busy(context_id);
        knows_members
    }

    fn mark_busy(&mut self, context_id: u64) {
        if !self.busy.contains(&context_id) {
            self.busy.push(context_id);
        }
    }

    /// The agreement of a communicator whose members are known.
    fn agreement(&mut self, context_id: u64, communicators: &impl Communicators) -> Option<&mut Agreement> {
        let &(rank, _) = self.communicators.get(&context_id)?.members.as_ref()?;
        self.mark_busy(context_id);
        let agreement = &mut self.communicators.get_mut(&context_id)?.agreement;
        Some(agreement.get_or_insert_with(|| Box::new(Agreement::new(rank, communicators.hosts(context_id)))))
    }

    /// Starts the program's call to shrink a communicator. It ends with [`Action::Finish`].
    pub fn shrink(&mut self, context_id: u64, request: Request, now: Time, communicators: &impl Communicators) {
        if let Some(agreement) = self.agreement(context_id, communicators) {
            agreement.begin(request, now);
        }
    }

    /// Makes that call end with `cause`.
    pub fn give_up(&mut self, context_id: u64, cause: Report, communicators: &impl Communicators) {
        if let Some(agreement) = self.agreement(context_id, communicators) {
            agreement.give_up(cause);
        }
    }

    /// The ranks for which that call waits, if this rank leads.
    pub fn awaited(&self, context_id: u64) -> Vec<Rank> {
        let agreement = self.communicators.get(&context_id).and_then(|membership| membership.agreement.as_ref());
        agreement.map(|agreement| agreement.awaited()).unwrap_or_default()
    }

    /// Takes in what the network has brought.
    pub fn handle(&mut self, event: Event, now: Time, communicators: &impl Communicators) {
        match event {
            Event::Received(peer, Message(body)) => {
                self.watcher.reached(peer, now);
                self.receive(peer, body, now, communicators);
            }
            Event::Reached(peer) => self.watcher.reached(peer, now),
            Event::Undelivered(peer, DialError::Refused) => self.refused(peer, now),
            Event::Undelivered(..) => {}
            Event::WatchOpened(id, peer) => {
                self.watcher.opened(id, peer, now, &mut self.actions);
                // The peer may have been cut off, and the rank that was to tell it may have left meanwhile.
                self.send_news(peer);
            }
            Event::WatchFailed(peer, error) => self.watcher.failed(peer, error, now),
            Event::WatchReceived(id, message) => self.watcher.received(id, message, &mut self.facts),
            Event::WatchEnded(id, ending) => self.watcher.ended(id, ending, now, &mut self.facts),
        }
    }

    fn refused(&mut self, peer: WorldRank, now: Time) {
        self.watcher.refused(peer, now);
        self.gossip.hurry(peer, now);
        for context_id in &self.busy {
            let Some(Membership { members: Some((_, rank_map)), gossip, agreement, .. }) =
                self.communicators.get_mut(context_id)
            else {
                continue;
            };
            if let Some(gossip) = gossip {
                gossip.hurry(peer, now);
            }
            if let Some(agreement) = agreement
                && let Some(rank) = rank_map.rank(peer)
                && agreement.refused(rank, now)
            {
                self.watcher.inquire(peer, now, &self.facts, &mut self.actions);
            }
        }
    }

    fn send(&mut self, peer: WorldRank, body: Body) {
        self.actions.push_back(Action::Send(peer, Message(body)));
    }

    /// Sends `peer` the news that it is not known to have, if there is any.
    fn send_news(&mut self, peer: WorldRank) {
        let items = self.facts.news[self.gossip.known_to(peer)..].to_vec();
        if !items.is_empty() {
            self.send(peer, Body::News { items, end: self.facts.news.len() });
        }
    }

    fn receive(&mut self, peer: WorldRank, body: Body, now: Time, communicators: &impl Communicators) {
        match body {
            Body::News { items, end } => {
                for item in items {
                    match item {
                        News::Death(departure) if departure.rank.0 < self.size => {
                            self.facts.record_departure(departure)
                        }
                        News::Death(_) => {}
                        News::Suspicion(suspicion) => self.facts.record_suspicion(suspicion, false),
                    }
                }
                self.send(peer, Body::NewsNoted { end });
            }
            Body::NewsNoted { end } => self.gossip.acknowledge(peer, end),
            Body::Revoke { context_id, rank, notice } => {
                let is_member = self.note_revocation(context_id, rank, notice);
                self.send(peer, Body::RevokeNoted { context_id, is_member });
            }
            Body::RevokeNoted { context_id, is_member } => {
                match self.communicators.get_mut(&context_id).and_then(|membership| membership.gossip.as_mut()) {
                    Some(gossip) if is_member => gossip.acknowledge(peer, 1),
                    Some(gossip) => gossip.skip(peer, now),
                    None => {}
                }
            }
            Body::Inquiry(rank) => {
                if let Some(departure) = self.facts.departure(rank) {
                    self.send(peer, Body::Departed(departure.clone()));
                }
            }
            Body::Departed(departure) => self.facts.record_departure(departure),
            Body::Agreement { context_id, message } => {
                self.receive_agreement(peer, context_id, message, now, communicators);
            }
        }
    }

    fn receive_agreement(
        &mut self,
        peer: WorldRank,
        context_id: u64,
        message: agreement::Message,
        now: Time,
        communicators: &impl Communicators,
    ) {
        if !self.communicators.contains_key(&context_id) {
            let votes = self.watcher.votes.iter().filter(|it| it.context_id == context_id).map(|it| it.vote.clone());
            if let Some(message) = message.answer_of_former_member(votes.collect()) {
                self.send(peer, Body::Agreement { context_id, message });
            }
            return;
        }
        let members = self.communicators[&context_id].members.as_ref();
        if let Some(rank) = members.and_then(|(_, rank_map)| rank_map.rank(peer))
            && let Some(agreement) = self.agreement(context_id, communicators)
        {
            agreement.receive(rank, message, now);
        }
    }

    /// Acts on all that has happened. Returns when to be called again if nothing else does.
    pub fn tick(&mut self, now: Time, communicators: &impl Communicators) -> Option<Time> {
        let wake = self.watcher.tick(now, &mut self.facts, &mut self.actions);
        let (told, gossips_wake) = self.gossip.tick(self.facts.news.len(), now, &self.facts);
        let mut wake = earlier(wake, gossips_wake);
        told.into_iter().for_each(|peer| self.send_news(peer));
        for at in 0..self.busy.len() {
            let context_id = self.busy[at];
            wake = earlier(wake, self.spread_revocation(context_id, now));
            wake = earlier(wake, self.step_agreement(context_id, now, communicators));
        }
        wake
    }

    fn spread_revocation(&mut self, context_id: u64, now: Time) -> Option<Time> {
        let membership = self.communicators.get_mut(&context_id)?;
        let (own, rank_map) = membership.members.as_ref()?;
        let (rank, notice) = membership.revocation.as_ref()?;
        let gossip = membership.gossip.get_or_insert_with(|| Gossip::new(rank_map.clone(), *own));
        let (told, wake) = gossip.tick(1, now, &self.facts);
        for peer in told {
            let body = Body::Revoke { context_id, rank: *rank, notice: notice.clone() };
            self.actions.push_back(Action::Send(peer, Message(body)));
        }
        wake
    }

    fn step_agreement(&mut self, context_id: u64, now: Time, communicators: &impl Communicators) -> Option<Time> {
        let membership = self.communicators.get(&context_id)?;
        if membership.agreement.as_ref()?.is_idle() {
            return None;
        }
        let rank_map = membership.members.as_ref()?.1.clone();
        let mut knowledge = Knowledge::default();
        for departure in self.facts.departures() {
            let Some(rank) = rank_map.rank(departure.rank) else { continue };
            let votes = departure.votes.iter().filter(|it| it.context_id == context_id).map(|it| it.vote.clone());
            knowledge.add_departure(rank, departure.exit, votes.collect());
        }
        for (suspect, fate) in self.suspects(context_id, now) {
            knowledge.suspects.extend(rank_map.rank(suspect).map(|rank| (rank, fate)));
        }

        let agreement = self.communicators.get_mut(&context_id)?.agreement.as_mut()?;
        let wake = agreement.tick(now, knowledge, &communicators.memory(context_id));
        while let Some(output) = agreement.poll() {
            match output {
                Output::Send(rank, message) => {
                    let message = Message(Body::Agreement { context_id, message });
                    self.actions.push_back(Action::Send(rank_map.world_rank(rank), message));
                }
                Output::Announce(decision) => {
                    self.watcher.announce_vote(Recorded::new(context_id, decision, false), &mut self.actions);
                }
                Output::Remember(decision) => self.watcher.votes.push(Recorded::new(context_id, decision, true)),
                Output::Publish(ballot) => self.actions.push_back(Action::Publish(context_id, ballot)),
                Output::Finish(outcome) => self.actions.push_back(Action::Finish(context_id, outcome)),
            }
        }
        wake
    }
}

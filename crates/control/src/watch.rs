//! Keeps a few idle connections, the watches, and reads from their ends what has become of other ranks.
//!
//! In a small job every two ranks have one. In a larger job a rank opens three: to the next rank of its host, which no
//! fault of the network can cut, and to two ranks on distant hosts. When one of those ranks goes, the next is taken.
//!
//! An orderly close without a goodbye proves a death. After any other end the rank is dialled again, and asked about.
//! Only if that brings no answer for the whole timeout does it become a suspect.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tutti_sys::rank::WorldRank;

use crate::facts::{Departure, Exit, Facts, Recorded, Suspicion};
use crate::message::{Action, Body, DialError, Ending, Message, WatchBody, WatchId, WatchMessage};
use crate::{Time, earlier};

/// Up to this many ranks, all watch each other.
const SMALL_JOB: u32 = 8;
/// The first pause before a rank is dialled again. It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// The pause before a rank that has gone is replaced. At the end of a job, most ranks have left before it is over.
const REPLACING: Duration = Duration::from_millis(100);
/// The least time between two inquiries about one rank.
const INQUIRING: Duration = Duration::from_millis(250);

/// How the kernels must probe a watch. They answer for a process that is merely stopped.
#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    /// The time between probes.
    pub interval: Duration,
    /// How long they may go unanswered before the watch ends.
    pub limit: Duration,
}

impl Keepalive {
    /// For a job in which a host may be silent for `timeout`. The rest of that time is for dialling again.
    pub fn new(timeout: Duration) -> Self {
        let interval = Duration::from_secs((timeout.as_secs() / 20).clamp(1, 30));
        Self { interval, limit: (timeout / 2).clamp(Duration::from_secs(2), Duration::from_secs(1 << 20)) }
    }
}

struct Watch {
    peer: WorldRank,
    /// Absent until the peer's first message has come.
    votes: Option<Vec<Recorded>>,
}

/// A rank with which there should be a watch.
struct Target {
    /// When to dial next; absent while a dial is under way.
    due: Option<Time>,
    pause: Duration,
    /// It was watched before, and so is known to have been there.
    was_watched: bool,
    /// Since when its host has not answered.
    silent_since: Option<Time>,
    /// Since when dials have failed.
    failing_since: Option<Time>,
}

/// One of the watches that this rank opens.
struct Slot {
    rank: Option<WorldRank>,
    kind: Kind,
    /// The pause before the next rank is tried. It doubles while none can be had.
    pause: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Always the same rank.
    Fixed,
    SameHost,
    OtherHost,
}

/// A rank that refuses connections.
struct Refusal {
    since: Time,
    inquired: Option<Time>,
}

/// One rank's failure detector.
pub struct Watcher {
    own: WorldRank,
    /// A label for each rank's host.
    hosts: Arc<[u32]>,
    timeout: Duration,
    epoch: u32,
    slots: Vec<Slot>,
    watches: BTreeMap<WatchId, Watch>,
    targets: BTreeMap<WorldRank, Target>,
    refusals: BTreeMap<WorldRank, Refusal>,
    /// This rank's own.
    pub votes: Vec<Recorded>,
}

impl Target {
    fn new(due: Time) -> Self {
        Self { due: Some(due), pause: FIRST_PAUSE, was_watched: false, silent_since: None, failing_since: None }
    }
}

impl Watcher {
    pub fn new(own: WorldRank, hosts: Arc<[u32]>, timeout: Duration, now: Time) -> Self {
        let mut this = Self {
            own,
            hosts,
            timeout,
            epoch: 0,
            slots: Vec::new(),
            watches: BTreeMap::new(),
            targets: BTreeMap::new(),
            refusals: BTreeMap::new(),
            votes: Vec::new(),
        };
        let size = this.size();
        let starts = if size <= SMALL_JOB {
            // Of two ranks that are opposite each other, the lower dials.
            let distances = (1..=size / 2).filter(|&distance| 2 * distance < size || own.0 < distance);
            Vec::from_iter(distances.map(|distance| (distance, Kind::Fixed)))
        } else {
            let [near, far] = this.distances();
            vec![(1, Kind::SameHost), (near, Kind::OtherHost), (far, Kind::OtherHost)]
        };
        for (distance, kind) in starts {
            let rank = this.first_fit(this.ahead(own, distance), kind, &Facts::default());
            this.targets.extend(rank.map(|rank| (rank, Target::new(now))));
            this.slots.push(Slot { rank, kind, pause: REPLACING });
        }
        this
    }

    fn size(&self) -> u32 {
        self.hosts.len() as u32
    }

    /// How far round the job the two watches to other hosts go. Neighbouring hosts often fail together.
    fn distances(&self) -> [u32; 2] {
        [self.size() / 5, self.size() / 2 - 1]
    }

    fn ahead(&self, rank: WorldRank, distance: u32) -> WorldRank {
        WorldRank((rank.0 + distance) % self.size())
    }

    fn is_same_host(&self, one: WorldRank, other: WorldRank) -> bool {
        self.hosts[one.index()] == self.hosts[other.index()]
    }

    /// The first rank from `start` on that a slot of this kind can watch.
    fn first_fit(&self, start: WorldRank, kind: Kind, facts: &Facts) -> Option<WorldRank> {
        let fits = |&rank: &WorldRank| {
            let is_placed = kind == Kind::Fixed || self.is_same_host(rank, self.own) == (kind == Kind::SameHost);
            is_placed && rank != self.own && !facts.is_gone(rank)
        };
        (0..self.size()).map(|distance| self.ahead(start, distance)).find(fits)
    }

    fn is_watching(&self, peer: WorldRank) -> bool {
        self.watches.values().any(|watch| watch.peer == peer)
    }

    /// A rank that this one should watch and does not yet.
    pub fn unwatched(&self) -> Option<WorldRank> {
        let is_greeted = |rank| self.watches.values().any(|watch| watch.peer == rank && watch.votes.is_some());
        self.slots.iter().filter_map(|slot| slot.rank).find(|&rank| !is_greeted(rank))
    }

    /// The ranks that have refused connections for as long as the timeout.
    pub fn vanished(&self, now: Time) -> impl Iterator<Item = WorldRank> {
        self.refusals.iter().filter(move |(_, it)| now.saturating_sub(it.since) >= self.timeout).map(|(&rank, _)| rank)
    }

    /// How long `rank` has refused connections, if it does.
    pub fn refusing_for(&self, rank: WorldRank, now: Time) -> Option<Duration> {
        self.refusals.get(&rank).map(|refusal| now.saturating_sub(refusal.since))
    }

    /// Takes note of a shrink. The ranks that it has kept get the whole timeout again.
    pub fn enter_epoch(&mut self, epoch: u32, now: Time) {
        if epoch > self.epoch {
            self.epoch = epoch;
            self.refusals.clear();
            for target in self.targets.values_mut() {
                target.silent_since = target.silent_since.and(Some(now));
                target.due = target.due.and(Some(now));
                target.failing_since = None;
            }
        }
    }

    pub fn reached(&mut self, peer: WorldRank, now: Time) {
        self.refusals.remove(&peer);
        if let Some(target) = self.targets.get_mut(&peer) {
            target.silent_since = None;
            target.failing_since = target.failing_since.and(Some(now));
            target.due = target.due.map(|due| due.min(now + REPLACING));
        }
    }

    pub fn refused(&mut self, peer: WorldRank, now: Time) {
        self.refusals.entry(peer).or_insert(Refusal { since: now, inquired: None });
    }

    /// Asks the ranks that are likely to watch `peer` whether it has gone, if it refuses connections.
    pub fn inquire(&mut self, peer: WorldRank, now: Time, facts: &Facts, actions: &mut VecDeque<Action>) {
        let Some(refusal) = self.refusals.get_mut(&peer).filter(|_| !facts.is_gone(peer)) else { return };
        // Ever less often, since the answer is seldom late.
        if refusal.inquired.is_some_and(|then| now - then < INQUIRING.max((then - refusal.since) / 2)) {
            return;
        }
        refusal.inquired = Some(now);
        let size = self.size();
        let on_its_host = |&rank: &WorldRank| self.is_same_host(rank, peer) && !facts.is_gone(rank);
        let others = || (1..size).map(|distance| self.ahead(peer, distance));
        let neighbours = [others().find(on_its_host), others().rfind(on_its_host)];
        let distances = if size <= SMALL_JOB { Vec::from_iter(1..size) } else { self.distances().into() };
        let distant = distances.iter().flat_map(|&distance| [distance, size - distance].map(|it| self.ahead(peer, it)));
        let mut asked = Vec::from_iter(neighbours.into_iter().flatten().chain(distant));
        asked.sort_unstable();
        asked.dedup();
        asked.retain(|&rank| rank != self.own && !facts.is_gone(rank));
        actions.extend(asked.into_iter().map(|rank| Action::Send(rank, Message(Body::Inquiry(peer)))));
    }

    pub fn opened(&mut self, id: WatchId, peer: WorldRank, now: Time, actions: &mut VecDeque<Action>) {
        self.reached(peer, now);
        if let Some(target) = self.targets.get_mut(&peer) {
            *target = Target { was_watched: true, ..Target::new(now) };
        }
        self.watches.insert(id, Watch { peer, votes: None });
        actions.push_back(Action::SendOnWatch(id, WatchMessage(WatchBody::Votes(self.votes.clone()))));
    }

    pub fn failed(&mut self, peer: WorldRank, error: DialError, now: Time) {
        if error == DialError::Refused {
            self.refused(peer, now);
        }
        let Some(target) = self.targets.get_mut(&peer) else { return };
        if error == DialError::Unanswered && target.silent_since.is_none() {
            target.failing_since = None;
        }
        // Within the timeout, the end of an outage must be found soon. Afterwards there is no hurry.
        let is_recent = now - *target.failing_since.get_or_insert(now) < self.timeout;
        let longest = if is_recent { Keepalive::new(self.timeout).interval / 2 } else { self.timeout / 2 };
        target.silent_since = if error == DialError::Unanswered { target.silent_since.or(Some(now)) } else { None };
        target.due = Some(now + longest.min(target.pause));
        target.pause = longest.min(2 * target.pause);
    }

    pub fn received(&mut self, id: WatchId, message: WatchMessage, facts: &mut Facts) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        match message.0 {
            WatchBody::Votes(votes) => watch.votes.get_or_insert_default().extend(votes),
            WatchBody::Goodbye(votes) => {
                facts.record_departure(Departure { rank: watch.peer, exit: Exit::Left, votes })
            }
        }
    }

    pub fn ended(&mut self, id: WatchId, ending: Ending, now: Time, facts: &mut Facts) {
        let Some(Watch { peer, votes }) = self.watches.remove(&id) else { return };
        match votes {
            _ if facts.is_gone(peer) => {}
            Some(votes) if ending == Ending::Closed => {
                facts.record_departure(Departure { rank: peer, exit: Exit::Died, votes });
            }
            Some(_) if !self.is_watching(peer) => {
                // The last answer may have come an interval before the silence began.
                let Keepalive { interval, limit } = Keepalive::new(self.timeout);
                let silent_since = (ending == Ending::TimedOut).then(|| (now + interval).saturating_sub(limit));
                self.targets.insert(peer, Target { was_watched: true, silent_since, ..Target::new(now + FIRST_PAUSE) });
            }
            _ => {}
        }
    }

    /// Has every watcher learn of a vote before anybody else can, so that this rank's death cannot hide it.
    pub fn announce_vote(&mut self, vote: Recorded, actions: &mut VecDeque<Action>) {
        let message = WatchMessage(WatchBody::Votes(vec![vote.clone()]));
        actions.extend(self.watches.keys().map(|&id| Action::SendOnWatch(id, message.clone())));
        self.votes.push(vote);
    }

    pub fn say_goodbye(&mut self, actions: &mut VecDeque<Action>) {
        let message = WatchMessage(WatchBody::Goodbye(self.votes.clone()));
        actions.extend(self.watches.keys().map(|&id| Action::SendOnWatch(id, message.clone())));
    }

    /// Returns when to be called again.
    pub fn tick(&mut self, now: Time, facts: &mut Facts, actions: &mut VecDeque<Action>) -> Option<Time> {
        self.replace_targets(now, facts);
        let slots = &self.slots;
        let is_wanted = |rank, target: &Target| target.was_watched || slots.iter().any(|slot| slot.rank == Some(rank));
        self.targets.retain(|&rank, target| !facts.is_gone(rank) && is_wanted(rank, target));
        self.refusals.retain(|&rank, _| !facts.is_gone(rank));

        let mut wake = None;
        let mut lost = Vec::new();
        let is_unwatched = |rank| self.watches.values().all(|watch| watch.peer != rank);
        for (&rank, target) in self.targets.iter_mut().filter(|&(&rank, _)| is_unwatched(rank)) {
            if target.due.is_some_and(|due| due <= now) {
                target.due = None;
                actions.push_back(Action::OpenWatch(rank));
            }
            wake = earlier(wake, target.due);
            if !target.was_watched {
                continue;
            }
            match target.silent_since.map(|since| since + self.timeout) {
                Some(limit) if limit > now => wake = earlier(wake, Some(limit)),
                Some(_) => facts.record_suspicion(Suspicion { rank, witness: self.own, epoch: self.epoch }, true),
                None => {}
            }
            lost.extend(self.refusals.contains_key(&rank).then_some(rank));
        }
        for rank in lost {
            self.inquire(rank, now, facts, actions);
        }
        wake
    }

    /// Moves each slot on whose rank has gone or cannot be had.
    fn replace_targets(&mut self, now: Time, facts: &Facts) {
        for at in 0..self.slots.len() {
            let Slot { rank: Some(rank), kind, pause } = self.slots[at] else { continue };
            let has_failed =
                self.targets.get(&rank).is_some_and(|target| target.failing_since.is_some() && target.due.is_some());
            let next = match kind {
                Kind::Fixed if facts.is_gone(rank) => None,
                Kind::Fixed => continue,
                _ if !facts.is_gone(rank) && self.is_watching(rank) => {
                    self.slots[at].pause = REPLACING;
                    continue;
                }
                _ if facts.is_gone(rank) || has_failed => self.first_fit(self.ahead(rank, 1), kind, facts),
                _ => continue,
            };
            self.slots[at] =
                Slot { rank: next, kind, pause: if has_failed { (2 * pause).min(self.timeout / 2) } else { pause } };
            if let Some(next) = next {
                self.targets.entry(next).or_insert(Target::new(now + pause));
            }
        }
    }
}

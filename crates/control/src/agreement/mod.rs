//! How the ranks of a communicator agree on who goes on in a new one.
//!
//! 1. One caller becomes the *leader*: the lowest that is there, or another if that one does not come forward.
//! 2. Its order reaches one rank of each host through a [tree](tree). That rank shows it to its host in shared memory,
//!    and reports the host's [tally](tally) back.
//! 3. When all who may call have, the leader proposes them. Those vote, and all other ranks are *barred* from voting.
//! 4. When the [votes suffice](tally), the leader commits, and each caller's program goes on.
//!
//! A new leader can take over at any point, since all state is in the ranks' ballots.

mod ballot;
mod leader;
mod service;
mod tally;
mod tree;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use ballot::{Ballot, Franchise, Neighbour, SharedMemory, Wish};
use ballot::{Call, Order, Phase, Refusal, Term};
use leader::Situation;
use service::Service;
pub use tally::Knowledge;
use tally::STALE;
pub use tree::{Hosts, Message};
use tutti_sys::error::{Error, ErrorKind, Report};
use tutti_sys::rank::Rank;

use crate::decision::{Decision, Vote};
use crate::facts::Exit;
use crate::{RankSet, Time};

/// How long a caller lets the hosts before its own come forward. Each doubling of their number adds as much again.
const DEFERENCE: Duration = Duration::from_millis(400);
/// How often a leader or a delegate looks at its host's ballots: soon after something has changed, and otherwise.
/// A new ballot also wakes the callers.
const QUICK_LOOK: Duration = Duration::from_millis(5);
const SLOW_LOOK: Duration = Duration::from_millis(200);
/// How long after twice the timeout a caller gives up, if no leader has ended its call by then.
const MARGIN: Duration = Duration::from_secs(15);

/// A program's call to shrink.
#[derive(Clone, Debug)]
pub struct Request {
    /// Whom it wants.
    pub wish: Wish,
    /// How long the other ranks get to call.
    pub timeout: Duration,
    /// A rank that has had that time already, and so gets only a second.
    pub laggard: Option<Rank>,
}

/// What the owner of an [`Agreement`] must do, in this order.
#[derive(Debug)]
pub enum Output {
    /// Sends a message to a rank on another host.
    Send(Rank, Message),
    /// Tells the ranks that watch this one of its vote.
    Announce(Decision),
    /// Keeps a decision that holds, for those who ask after this rank has left.
    Remember(Decision),
    /// Shows the ballot to the other ranks of the host.
    Publish(Box<Ballot>),
    /// Ends the program's call.
    Finish(Result<Decision, Report>),
}

/// The program's call that is under way.
struct Caller {
    request: Request,
    call: Call,
    began: Time,
    /// Since when it has had no leader.
    leaderless: Time,
    /// A leader that it excludes has displaced it, so it waits before it leads again.
    is_displaced: bool,
    abort: Option<Report>,
}

/// One rank's part in all shrinks of one communicator.
///
/// After [`begin`](Self::begin) its owner calls [`tick`](Self::tick) and carries out each [`Output`] from
/// [`poll`](Self::poll), again and again until one of them is [`Output::Finish`].
pub struct Agreement {
    own: Rank,
    hosts: Arc<Hosts>,
    /// The program's next call, if it makes one.
    instance: u32,
    attempt: u32,
    caller: Option<Caller>,
    ballot: Ballot,
    published: Ballot,
    service: Option<Service>,
    /// The greatest number of a term that it has heard of.
    last_term: u32,
    /// The ranks that have answered that they have left.
    former_members: Vec<(Rank, Vec<Vote>)>,
    awaited: RankSet,
    /// When its ballot or its tally last changed.
    changed: Option<Time>,
    outputs: VecDeque<Output>,
}

impl Agreement {
    /// For rank `own`.
    pub fn new(own: Rank, hosts: Arc<Hosts>) -> Self {
        Self {
            own,
            hosts,
            instance: 0,
            attempt: 0,
            caller: None,
            ballot: Ballot::default(),
            published: Ballot::default(),
            service: None,
            last_term: 0,
            former_members: Vec::new(),
            awaited: RankSet::default(),
            changed: None,
            outputs: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Whether a tick would do nothing.
    pub(crate) fn is_idle(&self) -> bool {
        self.caller.is_none() && self.service.is_none() && self.outputs.is_empty()
    }

    /// Starts a call of the program's.
    pub fn begin(&mut self, request: Request, now: Time) {
        let call = Call { instance: self.instance, attempt: self.attempt, wish: request.wish.clone() };
        self.ballot.call = Some(call.clone());
        self.caller = Some(Caller { request, call, began: now, leaderless: now, is_displaced: false, abort: None });
    }

    /// Makes that call end with `cause` at the next tick.
    pub fn give_up(&mut self, cause: Report) {
        if let Some(caller) = &mut self.caller {
            caller.abort = Some(cause);
        }
    }

    /// The first few ranks for which that call waits, if this rank leads.
    pub fn awaited(&self) -> Vec<Rank> {
        self.awaited.iter().take(16).collect()
    }

    /// Takes note that `rank` refuses connections. Says whether that holds the agreement up.
    pub(crate) fn refused(&mut self, rank: Rank, now: Time) -> bool {
        self.service.as_mut().is_some_and(|service| service.tree.pass_over(rank, &self.hosts, now))
    }

    pub(crate) fn receive(&mut self, from: Rank, message: Message, now: Time) {
        match (message, &mut self.service) {
            (Message::Hail, _) => {
                if !self.ballot.held.is_empty() {
                    self.outputs.push_back(Output::Send(from, Message::Held(self.ballot.held.clone())));
                }
                self.outputs.push_back(Output::Send(from, Message::Here));
            }
            (Message::Held(decisions), _) => decisions.into_iter().for_each(|decision| self.learn(decision)),
            (Message::Poll(order, hosts), _) => self.obey(from, *order, hosts, now),
            (Message::Gone(votes), _) => {
                if self.former_members.iter().all(|(known, _)| *known != from) {
                    self.former_members.push((from, votes));
                }
                self.refused(from, now);
            }
            (Message::Here, Some(service)) => service.tree.here(from, &self.hosts, now, &mut self.outputs),
            (Message::Report(term, hosts, tally), Some(service)) if term == service.term() => {
                service.tree.report(from, &hosts, *tally);
            }
            (Message::Outranked(term), Some(service)) if term.outranks(service.term()) => self.step_down(term, now),
            _ => {}
        }
    }

    /// Serves `hosts` for `parent`, unless this rank serves a greater term.
    fn obey(&mut self, parent: Rank, order: Order, hosts: std::ops::Range<u32>, now: Time) {
        let own_host = self.hosts.host_of(self.own);
        if !hosts.contains(&own_host) || hosts.end > self.hosts.count() {
            return;
        }
        self.last_term = self.last_term.max(order.term.number);
        if let Phase::Commit(decision) = &order.phase {
            self.learn(decision.clone());
        }
        if let Some(service) = self.service.as_ref().filter(|service| service.excludes(&order)) {
            return self.outputs.push_back(Output::Send(parent, Message::Outranked(service.term())));
        }
        if let Some(caller) = &mut self.caller
            && self.service.as_ref().is_some_and(Service::is_leading)
        {
            caller.is_displaced = true;
            caller.leaderless = now;
        }
        match &mut self.service {
            Some(service) if service.continues(&order, &hosts) => {
                service.renew(Some(parent), order, now, &mut self.outputs)
            }
            _ => self.service = Some(Service::new(Some(parent), order, hosts, own_host, now)),
        }
    }

    /// Stops serving, since `term` is greater, and has the parent do the same.
    fn step_down(&mut self, term: Term, now: Time) {
        self.last_term = self.last_term.max(term.number);
        if let Some(parent) = self.service.take().and_then(|service| service.parent) {
            self.outputs.push_back(Output::Send(parent, Message::Outranked(term)));
        }
        if let Some(caller) = &mut self.caller {
            caller.is_displaced = true;
            caller.leaderless = now;
        }
    }

    fn learn(&mut self, decision: Decision) {
        if decision.instance as usize == self.ballot.held.len() {
            self.outputs.push_back(Output::Remember(decision.clone()));
            self.ballot.held.push(decision);
        }
    }

    /// Acts on all that has happened. Returns when to be called again, unless it has nothing more to do.
    pub fn tick(&mut self, now: Time, mut knowledge: Knowledge, memory: &impl SharedMemory) -> Option<Time> {
        memory.show_life();
        let last_change = self.changed.take();
        let mut neighbours = memory.neighbours();
        for (rank, votes) in &self.former_members {
            knowledge.add_departure(*rank, Exit::Left, votes.clone());
        }
        for decision in neighbours.iter().flat_map(|neighbour| &neighbour.ballot.held) {
            self.learn(decision.clone());
        }
        self.service.take_if(|service| service.has_lapsed(now, &knowledge));
        self.show_own(&mut neighbours);

        self.follow(now, &neighbours, &knowledge, memory);
        self.show_own(&mut neighbours);
        self.serve(now, &neighbours, &knowledge, memory);
        let outcome = self.outcome(now);

        self.ballot.order = self.service.as_ref().map(|service| service.tree.order.clone());
        if self.ballot != self.published {
            self.published = self.ballot.clone();
            self.changed = Some(now);
            self.outputs.push_back(Output::Publish(Box::new(self.ballot.clone())));
        }
        self.outputs.extend(outcome.map(Output::Finish));

        let has_changed = self.changed.is_some();
        self.changed = self.changed.or(last_change);
        let pause = match (&self.service, &self.caller) {
            (Some(_), _) if has_changed => Duration::ZERO,
            (Some(_), _) => ((now - self.changed.unwrap_or(now)) / 2).clamp(QUICK_LOOK, SLOW_LOOK),
            (None, Some(_)) => SLOW_LOOK,
            (None, None) => return None,
        };
        Some(now + pause)
    }

    /// Puts this rank's own ballot among its neighbours', as it will be published.
    fn show_own(&mut self, neighbours: &mut [Neighbour]) {
        self.ballot.order = self.service.as_ref().map(|service| service.tree.order.clone());
        if let Some(own) = neighbours.iter_mut().find(|neighbour| neighbour.rank == self.own) {
            own.ballot.clone_from(&self.ballot);
        }
    }

    /// The caller's part: it obeys the greatest order on its host, or else may become the leader.
    fn follow(&mut self, now: Time, neighbours: &[Neighbour], knowledge: &Knowledge, memory: &impl SharedMemory) {
        let Some(caller) = &mut self.caller else { return };
        let call = caller.call.clone();
        let orders = || neighbours.iter().filter_map(|it| Some((it, it.ballot.order.as_ref()?)));
        let relevant = || orders().filter(|(_, order)| order.call.instance == call.instance);
        self.last_term = orders().map(|(_, order)| order.term.number).fold(self.last_term, u32::max);
        if let Some(cause) = relevant().find_map(|(_, order)| order.failure_of(self.own, &call)) {
            caller.abort.get_or_insert(cause.clone());
            return;
        }

        let is_live = |(neighbour, order): &(&Neighbour, &Order)| {
            let is_running = neighbour.exit.is_none() && neighbour.quiet < STALE;
            is_running
                && !matches!(order.phase, Phase::Fail(_))
                && !knowledge.departures.contains_key(&order.term.leader)
        };
        let live = relevant().filter(is_live).map(|(_, order)| order);
        let greatest = live.reduce(|best, next| if next.term.outranks(best.term) { next } else { best });
        if let Some(order) = greatest
            && self.service.as_ref().is_some_and(|it| it.is_leading() && order.term.outranks(it.term()))
        {
            self.step_down(order.term, now);
        }
        let Some(caller) = &mut self.caller else { return };
        match greatest.filter(|order| !call.wish.excludes(order.term.leader)) {
            Some(order) => {
                caller.leaderless = now;
                if let Phase::Propose(decision) = &order.phase
                    && order.call.matches(&call)
                {
                    self.vote(decision, memory);
                }
            }
            None => self.consider_leading(now, neighbours, knowledge),
        }
    }

    fn vote(&mut self, decision: &Decision, memory: &impl SharedMemory) {
        let has_voted = self.ballot.vote.as_ref().is_some_and(|vote| vote.instance >= decision.instance);
        if !has_voted
            && decision.members.contains(self.own)
            && memory.update(self.own, |it| it.claimed(decision.instance))
        {
            self.outputs.push_back(Output::Announce(decision.clone()));
            self.ballot.vote = Some(decision.clone());
        }
    }

    fn consider_leading(&mut self, now: Time, neighbours: &[Neighbour], knowledge: &Knowledge) {
        let Some(Caller { request, call, leaderless, is_displaced, .. }) = &self.caller else { return };
        if self.ballot.held.len() > call.instance as usize {
            return;
        }
        let may_lead = |rank: Rank| !call.wish.excludes(rank) && !knowledge.departures.contains_key(&rank);
        let is_rival = |it: &Neighbour| {
            let is_calling = it.ballot.call.as_ref().is_some_and(|theirs| theirs.instance == call.instance);
            it.rank < self.own && is_calling && it.exit.is_none() && it.quiet < STALE && may_lead(it.rank)
        };
        if neighbours.iter().any(is_rival) {
            return;
        }
        let own_host = self.hosts.host_of(self.own);
        let is_expected = |&rank: &Rank| may_lead(rank) && request.laggard != Some(rank);
        let first_expected = (0..own_host).find(|&host| self.hosts.ranks(host..host + 1).iter().any(is_expected));
        let earlier = own_host - first_expected.unwrap_or(own_host) + u32::from(*is_displaced);
        if now - *leaderless < DEFERENCE * earlier.checked_ilog2().map_or(0, |doublings| doublings + 1) {
            return;
        }
        self.last_term += 1;
        let term = Term { number: self.last_term, leader: self.own };
        let order = Order { term, call: call.clone(), refusal: self.ballot.refusal.clone(), phase: Phase::Gather };
        self.service = Some(Service::new(None, order, 0..self.hosts.count(), own_host, now));
    }

    /// The part of a delegate or the leader: it bars, collects the tally, and passes that up or acts on it.
    fn serve(&mut self, now: Time, neighbours: &[Neighbour], knowledge: &Knowledge, memory: &impl SharedMemory) {
        self.awaited = RankSet::default();
        let Some(service) = &mut self.service else { return };
        let (tally, has_changed) = service.tick(now, &self.hosts, neighbours, knowledge, memory, &mut self.outputs);
        if has_changed {
            self.changed = Some(now);
        }
        if service.is_leading()
            && let Some(caller) = &mut self.caller
            && caller.abort.is_none()
        {
            let earlier = caller.call.instance.checked_sub(1).map(|last| &self.ballot.held[last as usize]);
            let situation = Situation {
                own: self.own,
                size: self.hosts.size(),
                instance: caller.call.instance,
                request: &caller.request,
                electorate: earlier.map_or(RankSet::all(self.hosts.size()), |decision| decision.members.clone()),
                tally: &tally,
                knowledge,
                waited: now - caller.began,
                in_phase: now - service.phase_began,
            };
            self.awaited = situation.awaited();
            let mut order = service.tree.order.clone();
            match situation.next(&order.phase) {
                Ok(None) => return,
                Ok(Some(phase)) => order.phase = phase,
                Err(cause) => {
                    let Call { instance, attempt, .. } = caller.call;
                    order.refusal = Some(Refusal { instance, attempt, cause: cause.clone() });
                    order.phase = Phase::Fail(tally.callers.clone());
                    caller.abort = Some(cause);
                }
            }
            let committed = if let Phase::Commit(decision) = &order.phase { Some(decision.clone()) } else { None };
            service.renew(None, order, now, &mut self.outputs);
            if let Some(decision) = committed {
                self.learn(decision);
            }
        } else if let Some(decision) = tally.held {
            self.learn(decision);
        }
    }

    /// Ends the program's call, if it is time.
    fn outcome(&mut self, now: Time) -> Option<Result<Decision, Report>> {
        let Caller { request, call, began, abort, .. } = self.caller.as_ref()?;
        let own = self.own;
        let outcome = match self.ballot.held.get(call.instance as usize) {
            Some(decision) => self.accept(decision, &call.wish),
            None if let Some(cause) = abort => Err(cause.clone()),
            None if now - *began >= request.timeout.saturating_mul(2).saturating_add(MARGIN) => {
                let text =
                    format!("timed out: rank {own} waited {:?} for the others to agree on a shrink", now - *began);
                Err(Error::blaming(own, ErrorKind::Timeout, text).report())
            }
            None => return None,
        };
        let Call { instance, attempt, .. } = self.caller.take()?.call;
        self.ballot.call = None;
        match &outcome {
            Ok(_) => {
                self.instance += 1;
                self.attempt = 0;
            }
            Err(cause) => {
                self.attempt += 1;
                self.ballot.refusal = Some(Refusal { instance, attempt, cause: cause.clone() });
            }
        }
        // A leader whose call has ended otherwise than by its own order lets another take over.
        self.service.take_if(|service| service.is_leading());
        Some(outcome)
    }

    /// What a decision that holds means for a caller with `wish`.
    fn accept(&self, decision: &Decision, wish: &Wish) -> Result<Decision, Report> {
        let own = self.own;
        if !decision.members.contains(own) {
            let text = format!("rank {own} has been excluded: the others have shrunk the communicator without it");
            return Err(Error::blaming(own, ErrorKind::PeerLost, text).report());
        }
        let Wish::Without(excluded) = wish else { return Ok(decision.clone()) };
        let wanted = RankSet::all(self.hosts.size()).without(excluded);
        let Some(rank) = wanted.without(&decision.members).union(&decision.members.without(&wanted)).first() else {
            return Ok(decision.clone());
        };
        let verb = if wanted.contains(rank) { "without" } else { "with" };
        let text = format!("shrink differs: rank {own} {wish}, but the others have already gone on {verb} rank {rank}");
        Err(Error::blaming(rank, ErrorKind::Mismatch, text).report())
    }
}

impl Order {
    /// Why it makes the `call` of `rank` fail, if it does.
    fn failure_of(&self, rank: Rank, call: &Call) -> Option<&Report> {
        let refusal = self.refusal.as_ref().filter(|refusal| refusal.covers(call))?;
        let is_named = matches!(&self.phase, Phase::Fail(callers) if callers.contains(rank));
        let is_same_attempt = refusal.attempt == call.attempt;
        // A call that differs from the leader's is one of the causes, and cannot succeed either.
        let differs = matches!(self.phase, Phase::Fail(_)) && is_same_attempt && call.wish != self.call.wish;
        let fails = call.wish.needs(self.term.leader) || (is_named && is_same_attempt) || differs;
        (fails && !call.wish.excludes(self.term.leader)).then_some(&refusal.cause)
    }
}

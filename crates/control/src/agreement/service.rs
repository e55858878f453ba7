//! A rank's work for one term, as its leader or as a delegate: it keeps the order alive, and the tally current.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tutti_sys::rank::Rank;

use super::Output;
use super::ballot::{Neighbour, Order, Phase, SharedMemory, Term};
use super::tally::{Knowledge, STALE, Tally};
use super::tree::{Hosts, Message, Tree};
use crate::Time;

/// How often the leader repeats its order.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// How long a delegate serves without hearing it in the first term, and how long a final order is repeated.
const LEASE: Duration = Duration::from_secs(3);
/// The least time between two reports that no poll has asked for.
const REPORTING: Duration = Duration::from_millis(5);

/// See the module's description.
pub struct Service {
    /// Absent for the leader.
    pub parent: Option<Rank>,
    pub tree: Tree,
    pub phase_began: Time,
    /// When the order last came, or the leader last sent it.
    renewed: Time,
    /// When it last asked why the order has stopped coming.
    asked: Time,
    tally: Tally,
    /// When the parent was last told; absent while it is owed an answer.
    reported: Option<Time>,
    has_news: bool,
}

impl Service {
    pub fn new(parent: Option<Rank>, order: Order, hosts: Range<u32>, own_host: u32, now: Time) -> Self {
        Self {
            parent,
            tree: Tree::new(order, hosts, own_host, now),
            phase_began: now,
            renewed: now,
            asked: now,
            tally: Tally::default(),
            reported: None,
            has_news: false,
        }
    }

    pub fn term(&self) -> Term {
        self.tree.order.term
    }

    fn is_final(&self) -> bool {
        matches!(self.tree.order.phase, Phase::Commit(_) | Phase::Fail(_))
    }

    /// Whether this rank is the leader, and has yet to give its final order.
    pub fn is_leading(&self) -> bool {
        self.parent.is_none() && !self.is_final()
    }

    /// Whether it must turn `order` down.
    pub fn excludes(&self, order: &Order) -> bool {
        !self.is_final() && self.term().outranks(order.term) && self.tree.order.call.instance >= order.call.instance
    }

    /// Whether `order` for `hosts` belongs to the same tree.
    pub fn continues(&self, order: &Order, hosts: &Range<u32>) -> bool {
        self.term() == order.term && self.tree.order.call == order.call && self.tree.hosts == *hosts
    }

    /// Passes the order on, whether it is new or repeated.
    pub fn renew(&mut self, parent: Option<Rank>, order: Order, now: Time, outputs: &mut VecDeque<Output>) {
        // Two connections may deliver out of order, and nothing follows a final order.
        if order.phase != self.tree.order.phase && !self.is_final() {
            self.phase_began = now;
            self.tree.order = order;
        }
        self.parent = parent;
        self.renewed = now;
        self.reported = None;
        self.tree.poll_delegates(now, outputs);
    }

    /// Whether there is no more to do: the leader has gone or is silent, or its final order has had its time.
    pub fn has_lapsed(&self, now: Time, knowledge: &Knowledge) -> bool {
        if self.is_final() {
            let is_done = self.tree.is_committed() && matches!(self.tree.order.phase, Phase::Commit(_));
            return (is_done && self.reported.is_some() && !self.has_news) || now - self.phase_began >= LEASE;
        }
        let term = self.term();
        let is_silent = now - self.renewed >= LEASE * term.number.min(16);
        self.parent.is_some() && (is_silent || knowledge.departures.contains_key(&term.leader))
    }

    /// Returns the tally of the hosts that it serves, and whether that has changed.
    pub fn tick(
        &mut self,
        now: Time,
        hosts: &Hosts,
        neighbours: &[Neighbour],
        knowledge: &Knowledge,
        memory: &impl SharedMemory,
        outputs: &mut VecDeque<Output>,
    ) -> (Tally, bool) {
        if self.parent.is_none() && now - self.renewed >= HEARTBEAT {
            self.renew(None, self.tree.order.clone(), now, outputs);
        }
        // The commit is lost if a rank above this one dies or leaves the communicator before it has passed that on.
        if let Some(parent) =
            self.parent.filter(|_| !self.is_final() && now - self.renewed.max(self.asked) >= 2 * HEARTBEAT)
        {
            self.asked = now;
            let above = if knowledge.departures.contains_key(&parent) { self.term().leader } else { parent };
            outputs.push_back(Output::Send(above, Message::Hail));
        }
        self.tree.tick(hosts, knowledge, now, outputs);

        let order = &self.tree.order;
        let mut tally = Tally::default();
        tally.add_host(neighbours, &order.call, order.term.leader);
        if let Phase::Propose(decision) = &order.phase {
            for neighbour in neighbours {
                let will_vote = decision.members.contains(neighbour.rank)
                    && tally.callers.contains(neighbour.rank)
                    && neighbour.quiet < STALE;
                if !will_vote && memory.update(neighbour.rank, |it| it.barred(decision.instance)) {
                    tally.barred.insert(neighbour.rank);
                }
            }
        }
        tally.add_knowledge(knowledge, &order.call);
        self.tree.add_tallies(&mut tally);

        let has_changed = tally != self.tally;
        if has_changed {
            self.tally = tally.clone();
            self.has_news = true;
        }
        if self.reported.is_none_or(|then| self.has_news && now - then >= REPORTING) {
            self.reported = Some(now);
            self.has_news = false;
            let report = Message::Report(order.term, self.tree.hosts.clone(), Box::new(tally.clone()));
            outputs.extend(self.parent.map(|parent| Output::Send(parent, report)));
        }
        (tally, has_changed)
    }
}

//! Carries a leader's order to all hosts and their tallies back, in a tree of bounded degree.
//!
//! A rank that serves a range of hosts cuts the other hosts of that range into a few branches. For each branch it hails
//! ranks until one answers, and that *delegate* serves the branch in turn. Any rank can be a delegate, whatever its
//! program is doing. One that stops answering is replaced.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_sys::rank::Rank;

use super::Output;
use super::ballot::{Order, Term};
use super::tally::{Knowledge, Tally};
use crate::Time;
use crate::decision::{Decision, Vote};

/// The most branches on each side of a rank's own host.
const BRANCHES: u32 = 8;
/// How long hailed ranks get to answer before others are hailed too, and how many those are.
const HAILING: Duration = Duration::from_millis(200);
const HAILED_AT_ONCE: usize = 4;
/// How long a delegate may owe an answer in the first term.
const PATIENCE: Duration = Duration::from_secs(1);

/// A communicator's ranks by host. Hosts are numbered in the order of their lowest ranks.
pub struct Hosts {
    host_of: Vec<u32>,
    /// The ranks of one host after another, and where each host's start.
    ranks: Vec<Rank>,
    starts: Vec<u32>,
}

impl Hosts {
    /// From a label for each rank's host.
    pub fn new(labels: impl IntoIterator<Item = u32>) -> Self {
        let mut numbers = std::collections::HashMap::new();
        let number = |label| {
            let next = numbers.len() as u32;
            *numbers.entry(label).or_insert(next)
        };
        let host_of = Vec::from_iter(labels.into_iter().map(number));
        let mut ranks = Vec::from_iter(0..host_of.len() as Rank);
        ranks.sort_by_key(|&rank| host_of[rank as usize]);
        let start = |host| ranks.partition_point(|&rank| host_of[rank as usize] < host) as u32;
        let starts = (0..=numbers.len() as u32).map(start).collect();
        Self { host_of, ranks, starts }
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    pub(super) fn count(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    /// The number of the host of `rank`.
    pub fn host_of(&self, rank: Rank) -> u32 {
        self.host_of[rank as usize]
    }

    /// The ranks of some hosts.
    pub fn ranks(&self, hosts: Range<u32>) -> &[Rank] {
        &self.ranks[self.starts[hosts.start as usize] as usize..self.starts[hosts.end as usize] as usize]
    }
}

/// What ranks on different hosts say about a shrink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// Asks whether the rank can be a delegate. A delegate that hears no more orders also sends it, to learn why.
    Hail,
    Here,
    /// Comes before that if the rank knows of decisions that hold.
    Held(Vec<Decision>),
    /// The answer of a rank that has left the communicator, with its votes there.
    Gone(Vec<Vote>),
    /// Has the rank serve these hosts. It is repeated while the leader lives.
    Poll(Box<Order>, Range<u32>),
    /// The answer to a poll, and a new one whenever the tally changes.
    Report(Term, Range<u32>, Box<Tally>),
    /// The rank serves this greater term.
    Outranked(Term),
}

impl Message {
    /// What a rank that is no longer a member answers.
    pub(crate) fn answer_of_former_member(&self, votes: Vec<Vote>) -> Option<Self> {
        matches!(self, Self::Hail | Self::Poll(..)).then_some(Self::Gone(votes))
    }
}

struct Branch {
    hosts: Range<u32>,
    delegate: Option<Rank>,
    /// Since when the delegate has owed an answer.
    owing: Option<Time>,
    tally: Tally,
    /// How many of its ranks have had their turn to be hailed, the last of them, and when the next are due.
    turns: usize,
    hailed: Option<Rank>,
    due: Time,
}

/// One rank's part of the tree, in one term.
pub struct Tree {
    pub order: Order,
    /// The hosts that it serves, its own among them.
    pub hosts: Range<u32>,
    branches: Vec<Branch>,
}

impl Tree {
    pub fn new(order: Order, hosts: Range<u32>, own_host: u32, now: Time) -> Self {
        let mut branches = Vec::new();
        for side in [hosts.start..own_host, own_host + 1..hosts.end] {
            let width = (side.len() as u32).div_ceil(BRANCHES).max(1);
            for start in side.clone().step_by(width as usize) {
                branches.push(Branch {
                    hosts: start..side.end.min(start + width),
                    delegate: None,
                    owing: None,
                    tally: Tally::default(),
                    turns: 0,
                    hailed: None,
                    due: now,
                });
            }
        }
        Self { order, hosts, branches }
    }

    fn branch_of(&mut self, rank: Rank, hosts: &Hosts) -> Option<&mut Branch> {
        self.branches.iter_mut().find(|branch| branch.hosts.contains(&hosts.host_of(rank)))
    }

    /// Sends the order to every delegate.
    pub fn poll_delegates(&mut self, now: Time, outputs: &mut VecDeque<Output>) {
        for branch in &mut self.branches {
            branch.poll(&self.order, now, outputs);
        }
    }

    /// `rank` has answered a hail.
    pub fn here(&mut self, rank: Rank, hosts: &Hosts, now: Time, outputs: &mut VecDeque<Output>) {
        let order = self.order.clone();
        if let Some(branch) = self.branch_of(rank, hosts).filter(|branch| branch.delegate.is_none()) {
            branch.delegate = Some(rank);
            branch.owing = None;
            branch.poll(&order, now, outputs);
        }
    }

    pub fn report(&mut self, rank: Rank, range: &Range<u32>, tally: Tally) {
        let is_its = |branch: &&mut Branch| branch.hosts == *range && branch.delegate == Some(rank);
        if let Some(branch) = self.branches.iter_mut().find(is_its) {
            branch.owing = None;
            branch.tally = tally;
        }
    }

    /// `rank` cannot be a delegate. Says whether it was one, or had been hailed.
    pub fn pass_over(&mut self, rank: Rank, hosts: &Hosts, now: Time) -> bool {
        let Some(branch) = self.branch_of(rank, hosts) else { return false };
        if branch.delegate == Some(rank) {
            branch.lose_delegate(now);
        } else if branch.hailed == Some(rank) && branch.turns < hosts.ranks(branch.hosts.clone()).len() {
            branch.due = now;
        }
        branch.delegate.is_none()
    }

    /// Replaces the delegates that have gone or are silent, and hails where there is none.
    pub fn tick(&mut self, hosts: &Hosts, knowledge: &Knowledge, now: Time, outputs: &mut VecDeque<Output>) {
        // A crowded machine makes terms fail, so each is more patient than the last.
        let patience = PATIENCE * self.order.term.number.min(16);
        for branch in &mut self.branches {
            let is_gone = branch.delegate.is_some_and(|delegate| knowledge.departures.contains_key(&delegate));
            if is_gone || branch.owing.is_some_and(|since| now - since >= patience) {
                branch.lose_delegate(now);
            }
            if branch.delegate.is_none() && branch.due <= now {
                branch.hail(hosts, knowledge, now, outputs);
            }
        }
    }

    pub fn add_tallies(&self, tally: &mut Tally) {
        for branch in &self.branches {
            tally.merge(&branch.tally);
        }
    }

    /// Whether every branch has reported a decision that holds.
    pub fn is_committed(&self) -> bool {
        self.branches.iter().all(|branch| branch.tally.held.is_some())
    }
}

impl Branch {
    fn poll(&mut self, order: &Order, now: Time, outputs: &mut VecDeque<Output>) {
        if let Some(delegate) = self.delegate {
            self.owing.get_or_insert(now);
            outputs.push_back(Output::Send(delegate, Message::Poll(Box::new(order.clone()), self.hosts.clone())));
        }
    }

    fn lose_delegate(&mut self, now: Time) {
        self.delegate = None;
        self.owing = None;
        self.due = now;
        self.tally.keep_only_facts();
    }

    /// Hails the next ranks. Turns go across the hosts first, so that one lost host costs one turn.
    fn hail(&mut self, hosts: &Hosts, knowledge: &Knowledge, now: Time, outputs: &mut VecDeque<Output>) {
        let count = self.hosts.len();
        let most = hosts.ranks(self.hosts.clone()).len();
        let wanted = if self.turns == 0 { 1 } else { HAILED_AT_ONCE };
        let mut hailed = Vec::new();
        for _ in 0..most {
            let host = self.hosts.start + (self.turns % count) as u32;
            let ranks = hosts.ranks(host..host + 1);
            let rank = ranks[self.turns / count % ranks.len()];
            self.turns += 1;
            if !knowledge.departures.contains_key(&rank) && !hailed.contains(&rank) {
                hailed.push(rank);
            }
            if hailed.len() == wanted {
                break;
            }
        }
        self.hailed = hailed.last().copied();
        // Less often once all have had their turn.
        self.due = now + if self.turns > 2 * most { PATIENCE } else { HAILING };
        outputs.extend(hailed.into_iter().map(|rank| Output::Send(rank, Message::Hail)));
    }
}

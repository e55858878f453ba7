//! One simulated rank: its node, the driver of that node, and a program that recovers from every loss.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use tutti_control::{Action, Decision, Event, Exit, Fate, Node, RankSet, Request, WatchId, Wish};
use tutti_sys::error::Report;
use tutti_sys::rank::{Rank, RankMap, WorldRank};

use crate::memory::{Communicator, View};
use crate::network::Packet;
use crate::scenario::{Bug, Class, Fault, Filter};
use crate::world::{Task, World};

/// How often a program calls again after a shrink has failed.
const RETRIES: u32 = 2;
/// What a process takes over one event, such as accepting a connection and reading its message.
pub const HANDLING: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Working,
    /// It has met an error, and is about to shrink.
    Reacting,
    /// It has been shrinking since that time on its own clock.
    Shrinking(Duration),
    GaveUp,
}

pub struct Process {
    pub node: Node,
    pub communicator: Rc<Communicator>,
    pub rank: Rank,
    pub program: Program,
    pub failures: Vec<Report>,
    pub watches: Vec<WatchId>,
    /// The ranks with which a watch has timed out.
    pub timed_out: Vec<u32>,
    /// What has come while it was stopped or busy.
    pub inbox: VecDeque<Event>,
    /// How many stops are in force, since when, and how long the earlier ones took.
    stops: u32,
    stopped_at: Duration,
    stopped_for: Duration,
    /// The earliest time for which a wake is scheduled.
    pub wake: Option<Duration>,
    pub busy_until: Duration,
    /// What it has sent and received.
    pub messages: u64,
    pub bytes: u64,
    pub peers: BTreeSet<u32>,
}

impl Process {
    pub fn new(mut node: Node, communicator: Rc<Communicator>, rank: Rank) -> Self {
        node.enter(communicator.context_id, 0);
        node.set_members(communicator.context_id, rank, communicator.rank_map.clone(), Duration::ZERO);
        Self {
            node,
            communicator,
            rank,
            program: Program::Working,
            failures: Vec::new(),
            watches: Vec::new(),
            timed_out: Vec::new(),
            inbox: VecDeque::new(),
            stops: 0,
            stopped_at: Duration::ZERO,
            stopped_for: Duration::ZERO,
            wake: None,
            busy_until: Duration::ZERO,
            messages: 0,
            bytes: 0,
            peers: BTreeSet::new(),
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stops > 0
    }

    pub fn stop(&mut self, now: Duration) {
        if self.stops == 0 {
            self.stopped_at = now;
        }
        self.stops += 1;
    }

    pub fn resume(&mut self, now: Duration) {
        self.stops -= 1;
        if self.stops == 0 {
            self.stopped_for += now - self.stopped_at;
        }
    }

    pub fn count_message(&mut self, peer: u32, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
        self.peers.insert(peer);
    }

    /// The members of its communicator that it takes to be dead or silent.
    pub fn lost_members(&self, clock: Duration) -> RankSet {
        let Communicator { context_id, rank_map, .. } = &*self.communicator;
        let is_fault = |&rank: &WorldRank| {
            matches!(self.node.fate(*context_id, rank, clock), Some(Fate::Gone(Exit::Died) | Fate::Silent))
        };
        self.node.losses(*context_id, clock).filter(is_fault).filter_map(|rank| rank_map.rank(rank)).collect()
    }
}

impl World<'_> {
    /// The time that a rank's driver gives its node.
    pub fn clock(&self, rank: u32) -> Duration {
        if self.scenario.bug == Some(Bug::StoppedTimeCounts) {
            return self.now;
        }
        self.now - self.processes[rank as usize].stopped_for
    }

    /// Lets a process handle what has come, and do what is due.
    pub fn run_process(&mut self, rank: u32) {
        let at = rank as usize;
        if self.exits[at].is_some() || self.processes[at].is_stopped() {
            return;
        }
        if self.now < self.processes[at].busy_until {
            return self.wake(rank, self.processes[at].busy_until - self.now);
        }
        let clock = self.clock(rank);
        let process = &mut self.processes[at];
        let communicator = process.communicator.clone();
        let view = View { communicator: &communicator, rank: process.rank, exits: &self.exits, now: self.now };
        process.busy_until = self.now + HANDLING * process.inbox.len() as u32;
        for event in std::mem::take(&mut process.inbox) {
            process.node.handle(event, clock, &view);
        }
        if let Some(wake) = process.node.tick(clock, &view) {
            self.wake(rank, wake.saturating_sub(clock));
        }
        while self.exits[at].is_none()
            && let Some(action) = self.processes[at].node.poll()
        {
            self.act(rank, action);
        }
        let process = &self.processes[at];
        if process.program == Program::Working
            && (process.node.revocation(process.communicator.context_id).is_some()
                || !process.lost_members(clock).is_empty())
        {
            self.meet_error(rank);
        }
    }

    fn act(&mut self, rank: u32, action: Action) {
        if self.traces && matches!(action, Action::Publish(..) | Action::Finish(..)) {
            println!("{:?} rank {rank} does {action:?}", self.now);
        }
        match action {
            Action::Send(..)
                if self.scenario.bug == Some(Bug::NoGossip)
                    && self.processes[rank as usize].program == Program::Working => {}
            Action::Send(to, message) => self.send(rank, to.0, message),
            Action::OpenWatch(peer) => self.open_watch(rank, peer.0),
            Action::SendOnWatch(id, message) => {
                let is_vote = matches!(self.processes[rank as usize].program, Program::Shrinking(_));
                if !(is_vote && self.scenario.bug == Some(Bug::UnannouncedVote)) {
                    self.write(id, Packet::Data(message));
                }
                if is_vote && self.random.f64() < self.scenario.risk_of_voting / 4.0 {
                    self.strike(rank);
                }
            }
            Action::Publish(_, ballot) => {
                let Process { communicator, rank: own, .. } = &self.processes[rank as usize];
                let communicator = communicator.clone();
                communicator.blocks[*own as usize].ballot.replace(*ballot);
                // Publishing wakes the callers on the host.
                for neighbour in self.ranks_on_host_of(rank) {
                    if neighbour != rank && matches!(self.processes[neighbour as usize].program, Program::Shrinking(_))
                    {
                        self.wake(neighbour, HANDLING);
                    }
                }
            }
            Action::Finish(_, Ok(decision)) => self.go_on(rank, decision),
            Action::Finish(_, Err(cause)) => {
                self.check_wait(rank);
                let process = &mut self.processes[rank as usize];
                let is_excluded = cause.message.contains("has been excluded");
                process.failures.push(cause);
                process.program = Program::GaveUp;
                if !is_excluded && process.failures.len() <= RETRIES as usize {
                    self.meet_error(rank);
                }
            }
        }
    }

    /// Makes something happen to a rank as it votes, or a moment later.
    fn strike(&mut self, rank: u32) {
        let host = self.scenario.hosts[rank as usize];
        let length = self.scenario.timeout.mul_f64(3.0 * self.random.f64());
        let delay = (self.scenario.latency + self.scenario.jitter).mul_f64(8.0 * self.random.f64());
        match self.random.u32(0..if self.scenario.class == Class::Chaos { 5 } else { 2 }) {
            0 => self.apply(Fault::Kill(rank)),
            1 => self.schedule(delay, Task::Fault(Fault::Kill(rank))),
            2 => self.schedule(delay, Task::Fault(Fault::Stop(rank, length))),
            3 => self.schedule(delay, Task::Fault(Fault::Cut(vec![host], Filter::Drop, length))),
            _ => {
                // The voter dies, and another host loses touch before it hears the outcome.
                let other = self.scenario.hosts[self.random.usize(0..self.processes.len())];
                self.schedule(delay, Task::Fault(Fault::Kill(rank)));
                self.schedule(delay * 2, Task::Fault(Fault::Cut(vec![other], Filter::Drop, length)));
            }
        }
    }

    pub fn meet_error(&mut self, rank: u32) {
        if self.scenario.class == Class::Harmless {
            let lost = self.processes[rank as usize].lost_members(self.clock(rank));
            self.violate(format!("rank {rank} has an error without a fault; it has lost {lost:?}"));
        }
        self.processes[rank as usize].program = Program::Reacting;
        let delay = self.scenario.reaction.mul_f64(self.random.f64());
        self.schedule(delay, Task::Shrink(rank));
    }

    pub fn shrink(&mut self, rank: u32) {
        let at = rank as usize;
        if self.exits[at].is_some() {
            return;
        }
        if self.processes[at].is_stopped() {
            return self.schedule(Duration::from_secs(1), Task::Shrink(rank));
        }
        let clock = self.clock(rank);
        let process = &mut self.processes[at];
        let lost = process.lost_members(clock);
        let has_list = self.scenario.uses_lists && process.failures.is_empty();
        let wish = if has_list { Wish::Without(lost) } else { Wish::Survivors };
        let communicator = process.communicator.clone();
        let view = View { communicator: &communicator, rank: process.rank, exits: &self.exits, now: self.now };
        process.program = Program::Shrinking(clock);
        process.node.revoke(communicator.context_id, Vec::new());
        if process.failures.is_empty() {
            // The others may be in the next communicator before this rank knows its members.
            process.node.enter(communicator.context_id + 1, communicator.epoch + 1);
        }
        let request = Request { wish, timeout: self.scenario.timeout, laggard: None };
        process.node.shrink(communicator.context_id, request, clock, &view);
        self.run_process(rank);
    }

    /// Moves a rank into the communicator of `decision`.
    fn go_on(&mut self, rank: u32, decision: Decision) {
        self.check_wait(rank);
        let clock = self.clock(rank);
        let parent = self.processes[rank as usize].communicator.clone();
        let make = || {
            let world_ranks = decision.members.iter().map(|old| parent.rank_map.world_rank(old)).collect();
            let rank_map = RankMap { size: decision.members.len() as u32, world_ranks };
            (decision.clone(), Communicator::new(parent.epoch + 1, rank_map, &self.scenario.hosts))
        };
        let (first, child) = parent.child.borrow_mut().get_or_insert_with(make).clone();
        if first != decision {
            return self.violate(format!("two communicators go on: {first:?} and {decision:?}"));
        }
        self.last_shrink = self.now;
        let process = &mut self.processes[rank as usize];
        parent.blocks[process.rank as usize].has_left.set(true);
        process.node.leave(parent.context_id);
        process.rank = child.rank_map.rank(WorldRank(rank)).expect("a rank goes on only as a member");
        process.node.set_members(child.context_id, process.rank, child.rank_map.clone(), clock);
        process.communicator = child;
        process.program = Program::Working;
        process.failures.clear();
    }

    /// Ends a process. Its kernel closes each watch in order, or resets it if it has unread data.
    pub fn end_process(&mut self, rank: u32, exit: Exit) {
        let at = rank as usize;
        if self.exits[at].is_some() || (exit == Exit::Left && self.processes[at].is_stopped()) {
            return;
        }
        if exit == Exit::Left {
            self.processes[at].busy_until = self.now;
            self.run_process(rank);
            self.processes[at].node.say_goodbye();
            let newest =
                self.processes[at].watches.last().copied().filter(|_| self.scenario.bug == Some(Bug::LostGoodbye));
            while let Some(action) = self.processes[at].node.poll() {
                if let Action::SendOnWatch(id, message) = action
                    && Some(id) != newest
                {
                    self.write(id, Packet::Data(message));
                }
            }
        }
        self.exits[at].get_or_insert(exit);
        for id in self.processes[at].watches.clone() {
            let is_unread = |event: &Event| matches!(event, Event::WatchReceived(on, _) if *on == id);
            let packet = if self.processes[at].inbox.iter().any(is_unread) { Packet::Reset } else { Packet::Fin };
            self.write(id, packet);
        }
    }
}

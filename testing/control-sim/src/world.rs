//! The loop of one run: a queue of what happens when.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tutti_control::{Ending, Event, Exit, Message, Node, WatchId};
use tutti_sys::rank::{RankMap, WorldRank};

use crate::agenda::Agenda;
use crate::memory::Communicator;
use crate::network::End;
use crate::process::{Process, Program};
use crate::scenario::{Fault, Filter, Scenario};

pub enum Task {
    Fault(Fault),
    Resume(u32),
    Heal(usize),
    Wake(u32),
    Deliver(u32, Box<Event>),
    Shrink(u32),
    /// The rank learns the members of its subgroup.
    EndSplit(u32),
    Transmit {
        from: u32,
        to: u32,
        message: Box<Message>,
        tries: u32,
    },
    Connect {
        from: u32,
        to: u32,
    },
    Exchange(WatchId),
    Probe(WatchId),
}

pub struct World<'a> {
    pub scenario: &'a Scenario,
    pub random: Rng,
    pub now: Duration,
    tasks: Agenda<Task>,
    pub processes: Vec<Process>,
    pub exits: Vec<Option<Exit>>,
    by_host: BTreeMap<u32, Vec<u32>>,
    pub ends: Vec<End>,
    /// Each with the hosts on one side, until it heals.
    pub cuts: Vec<Option<(Vec<u32>, Filter)>>,
    pub dark_hosts: Vec<u32>,
    /// When the last fault began or ended.
    last_fault: Duration,
    pub last_shrink: Duration,
    /// Whether the bytes of messages are counted.
    pub measures: bool,
    pub violation: Option<String>,
    pub traces: bool,
}

/// What a run took.
#[derive(Debug, PartialEq, Eq)]
pub struct Figures {
    /// Until the last rank was in its new communicator: from the last fault, or from the beginning of a start-up.
    pub time: Duration,
    /// The most that any rank sent and received in the whole run.
    pub messages: u64,
    /// The same in bytes, if they were counted.
    pub bytes: u64,
    /// A bound on the sockets that any rank had at once.
    pub sockets: usize,
}

/// Plays a scenario. If it `measures`, the bytes of messages are counted. If it `traces`, it prints each event.
///
/// # Errors
///
/// The first promise that was broken.
pub fn run(scenario: &Scenario, measures: bool, traces: bool) -> Result<Figures, String> {
    let size = scenario.hosts.len() as u32;
    let labels: Arc<[u32]> = scenario.hosts.clone().into();
    let first = Communicator::new(0, RankMap { size, world_ranks: Arc::default() }, &labels);
    let node = |rank| Node::new(WorldRank(rank), labels.clone(), scenario.timeout, Duration::ZERO);
    let mut world = World {
        scenario,
        random: Rng::with_seed(!scenario.seed),
        now: Duration::ZERO,
        tasks: Agenda::default(),
        processes: (0..size).map(|rank| Process::new(node(rank), first.clone(), rank)).collect(),
        exits: vec![None; size as usize],
        by_host: BTreeMap::new(),
        ends: Vec::new(),
        cuts: Vec::new(),
        dark_hosts: Vec::new(),
        last_fault: scenario.faults.iter().map(|&(time, _)| time).max().unwrap_or_default(),
        last_shrink: Duration::ZERO,
        measures,
        violation: None,
        traces,
    };
    for rank in 0..size {
        world.by_host.entry(scenario.hosts[rank as usize]).or_default().push(rank);
        world.wake(rank, Duration::ZERO);
    }
    for (time, fault) in &scenario.faults {
        world.schedule(*time, Task::Fault(fault.clone()));
    }
    world.play();
    world.check_end();
    match world.violation.take() {
        Some(violation) => Err(violation),
        None => Ok(world.figures()),
    }
}

impl World<'_> {
    pub fn schedule(&mut self, delay: Duration, task: Task) {
        self.tasks.add(self.now + delay, task);
    }

    pub fn deliver(&mut self, delay: Duration, rank: u32, event: Event) {
        self.schedule(delay, Task::Deliver(rank, Box::new(event)));
    }

    pub fn wake(&mut self, rank: u32, delay: Duration) {
        let time = self.now + delay;
        if self.processes[rank as usize].wake.is_none_or(|earlier| time < earlier) {
            self.processes[rank as usize].wake = Some(time);
            self.schedule(delay, Task::Wake(rank));
        }
    }

    pub fn ranks_on_host_of(&self, rank: u32) -> Vec<u32> {
        self.by_host[&self.scenario.hosts[rank as usize]].clone()
    }

    pub fn violate(&mut self, what: String) {
        self.violation.get_or_insert(format!("at {:?}: {what}", self.now));
    }

    /// Runs until all has been quiet for long enough that nothing more can come of the faults.
    fn play(&mut self) {
        let timeout = self.scenario.timeout;
        let mut end = Duration::ZERO;
        while self.violation.is_none()
            && let Some((time, task)) = self.tasks.next()
        {
            if time > end {
                end = self.last_fault.max(self.last_shrink) + timeout * 2;
                let is_busy = |(process, exit): (&Process, &Option<Exit>)| {
                    exit.is_none() && matches!(process.program, Program::Reacting | Program::Shrinking(_))
                };
                if time > end && self.processes.iter().zip(&self.exits).any(is_busy) && time < end + timeout * 40 {
                    end = time + Duration::from_secs(1);
                }
                if time > end {
                    return;
                }
            }
            self.now = time;
            self.perform(task);
        }
    }

    fn perform(&mut self, task: Task) {
        match task {
            Task::Fault(fault) => self.apply(fault),
            Task::Resume(rank) => {
                self.processes[rank as usize].resume(self.now);
                self.run_process(rank);
            }
            Task::Heal(cut) => self.cuts[cut] = None,
            Task::Wake(rank) => {
                if self.processes[rank as usize].wake.take_if(|time| *time == self.now).is_some() {
                    self.run_process(rank);
                }
            }
            Task::Deliver(rank, event) => {
                if self.traces {
                    println!("{:?} rank {rank}: {event:?}", self.now);
                }
                if self.exits[rank as usize].is_none() {
                    self.processes[rank as usize].inbox.push_back(*event);
                    self.run_process(rank);
                }
            }
            Task::Shrink(rank) => self.shrink(rank),
            Task::EndSplit(rank) => self.end_split(rank),
            Task::Transmit { from, to, message, tries } => self.transmit(from, to, message, tries),
            Task::Connect { from, to } => self.connect(from, to),
            Task::Exchange(id) => self.exchange(id),
            Task::Probe(id) => self.probe(id),
        }
    }

    pub fn apply(&mut self, fault: Fault) {
        if self.traces {
            println!("{:?} {fault:?}", self.now);
        }
        let mut lasts = Duration::ZERO;
        match fault {
            Fault::Kill(rank) => self.end_process(rank, Exit::Died),
            Fault::Exit(rank) => self.end_process(rank, Exit::Left),
            Fault::Stop(rank, length) => {
                lasts = length;
                self.processes[rank as usize].stop(self.now);
                self.schedule(length, Task::Resume(rank));
            }
            Fault::Suspend(length) => {
                (0..self.processes.len() as u32).for_each(|rank| self.apply(Fault::Stop(rank, length)))
            }
            Fault::PowerOff(host) => {
                self.dark_hosts.push(host);
                for &rank in &self.by_host[&host] {
                    self.exits[rank as usize].get_or_insert(Exit::Died);
                }
                self.start_probes();
            }
            Fault::Cut(hosts, filter, length) => {
                self.cuts.push(Some((hosts, filter)));
                self.start_probes();
                if length < Duration::MAX / 8 {
                    lasts = length;
                    self.schedule(length, Task::Heal(self.cuts.len() - 1));
                }
            }
            Fault::Reset(rank) => {
                if let Some(id) = self.random.choice(self.processes[rank as usize].watches.clone()) {
                    self.end_watch(id, Ending::Reset);
                    self.end_watch(id ^ 1, Ending::Reset);
                }
            }
            Fault::Fail(rank) if self.processes[rank as usize].program == Program::Working => self.meet_error(rank),
            Fault::Fail(_) => {}
            Fault::Split(length) => {
                lasts = length;
                self.begin_split(length);
            }
            Fault::FailSubgroup(rank) => self.fail_subgroup(rank),
        }
        self.last_fault = self.last_fault.max(self.now + lasts);
    }

    fn figures(&self) -> Figures {
        let most = |of: fn(&Process) -> u64| self.processes.iter().map(of).max().unwrap_or(0);
        Figures {
            time: self.last_shrink.saturating_sub(self.last_fault),
            messages: most(|process| process.messages),
            bytes: most(|process| process.bytes),
            sockets: most(|process| (process.peers.len() + process.watches.len()) as u64) as usize,
        }
    }
}

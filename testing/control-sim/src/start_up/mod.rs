//! Drives the [tree of a start-up](tutti_control::meeting) through faults. A communicator grows by the same rounds.
//!
//! It checks that every wait ends, that a rank that succeeds has got its own answers to everybody's parts, that an outage
//! which heals in time is no error, and that a single kill is blamed on its victim.

mod actors;
mod network;
mod scenario;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use actors::{Leaf, ROUNDS};
use fastrand::Rng;
use network::Link;
use scenario::Fault;
pub use scenario::Scenario;
use tutti_control::meeting::{Event, GRACE, LinkId, Relay, Root};
use tutti_sys::error::ErrorKind;

use crate::Figures;
use crate::agenda::Agenda;
use crate::process::HANDLING;
use crate::scenario::up_to;

/// What a process takes to copy and decode a byte, in nanoseconds.
const NANOSECONDS_A_BYTE: u64 = 4;

/// A thread of the process of some rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Actor {
    /// It is in the process of rank 0.
    Root,
    Relay(u32),
    Rank(u32),
}

enum Task {
    Fault(Fault),
    /// The rank looks for the tree.
    Come(u32),
    /// A call of this rank's process reaches a node. It is a relay's, or else the rank's first.
    Connect {
        rank: u32,
        to: Actor,
        is_relay: bool,
    },
    Deliver(Actor, Box<Event>),
    Wake(u32),
}

#[derive(Default)]
struct Process {
    is_dead: bool,
    /// Until when it is stopped, and for how long it has been by then.
    stopped_until: Duration,
    stopped_for: Duration,
    busy_until: Duration,
    sending_until: Duration,
    /// What waits for it while it is stopped or busy.
    backlog: VecDeque<Task>,
    wake: Option<Duration>,
    links: Vec<LinkId>,
    sockets: usize,
    most_sockets: usize,
    messages: u64,
    bytes: u64,
}

impl Process {
    fn count(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }
}

struct StartUp<'a> {
    scenario: &'a Scenario,
    random: Rng,
    now: Duration,
    agenda: Agenda<Task>,
    processes: Vec<Process>,
    links: Vec<Link>,
    /// The hosts that are cut off, and until when.
    cuts: Vec<(u32, Duration)>,
    walled_hosts: Vec<u32>,
    root: Root,
    /// The round that the root is in.
    round: usize,
    relays: BTreeMap<u32, Relay>,
    leaves: Vec<Leaf>,
    /// Whether the root listens, and the relay of each host that does or soon will.
    is_root_listening: bool,
    listening: BTreeMap<u32, u32>,
    violation: Option<String>,
}

/// Plays a start-up. If it `traces`, it prints each event.
///
/// # Errors
///
/// The first promise that was broken.
pub fn run(scenario: &Scenario, traces: bool) -> Result<Figures, String> {
    let size = scenario.hosts.len();
    let mut this = StartUp {
        scenario,
        random: Rng::with_seed(!scenario.seed),
        now: Duration::ZERO,
        agenda: Agenda::default(),
        processes: (0..size).map(|_| Process::default()).collect(),
        links: Vec::new(),
        cuts: Vec::new(),
        walled_hosts: Vec::new(),
        root: Root::new(scenario.timeout, size),
        round: 0,
        relays: BTreeMap::new(),
        leaves: (0..size).map(|_| Leaf::default()).collect(),
        is_root_listening: true,
        listening: BTreeMap::new(),
        violation: None,
    };
    for rank in 0..size as u32 {
        this.agenda.add(up_to(&mut this.random, scenario.spread), Task::Come(rank));
    }
    for (time, fault) in &scenario.faults {
        this.agenda.add(*time, Task::Fault(fault.clone()));
    }
    while let Some((time, task)) = this.agenda.next() {
        this.now = time;
        if let (true, Task::Deliver(actor, event)) = (traces, &task) {
            println!("{time:?} {actor:?}: {:.200}", format!("{event:?}"));
        }
        this.perform(task);
    }
    this.check();
    this.violation.take().map_or(Ok(this.figures()), Err)
}

impl Actor {
    fn rank(self) -> u32 {
        match self {
            Self::Root => 0,
            Self::Relay(rank) | Self::Rank(rank) => rank,
        }
    }
}

impl StartUp<'_> {
    fn host(&self, actor: Actor) -> u32 {
        self.scenario.hosts[actor.rank() as usize]
    }

    fn process(&mut self, actor: Actor) -> &mut Process {
        &mut self.processes[actor.rank() as usize]
    }

    /// The time for which the process of `rank` has run.
    fn clock(&self, rank: u32) -> Duration {
        self.now - self.processes[rank as usize].stopped_for
    }

    fn violate(&mut self, what: String) {
        self.violation.get_or_insert(format!("at {:?} of its start-up: {what}", self.now));
    }

    fn wake_at(&mut self, rank: u32, time: Duration) {
        let wake = &mut self.processes[rank as usize].wake;
        if wake.is_none_or(|earlier| time < earlier) {
            *wake = Some(time);
            self.agenda.add(time, Task::Wake(rank));
        }
    }

    fn perform(&mut self, task: Task) {
        let now = self.now;
        let rank = match task {
            Task::Fault(fault) => return self.apply(fault),
            Task::Wake(rank) if self.processes[rank as usize].wake.take_if(|time| *time == now).is_none() => return,
            Task::Wake(rank) => rank,
            // A node accepts its callers one by one, and a dead one's kernel refuses them.
            Task::Connect { rank, to, is_relay } if self.process(to).is_dead => {
                return self.answer_call(rank, to, is_relay);
            }
            Task::Connect { to: actor, .. } | Task::Deliver(actor, _) => actor.rank(),
            Task::Come(rank) => rank,
        };
        let process = &mut self.processes[rank as usize];
        if process.is_dead {
            return;
        }
        match task {
            Task::Wake(_) => {}
            // Connections that are open are served before new ones.
            Task::Deliver(..) => {
                let first_call = process.backlog.iter().position(|task| matches!(task, Task::Connect { .. }));
                process.backlog.insert(first_call.unwrap_or(process.backlog.len()), task);
            }
            _ => process.backlog.push_back(task),
        }
        self.run_process(rank);
    }

    /// Lets a process do the next thing, unless it is stopped or busy.
    fn run_process(&mut self, rank: u32) {
        let process = &mut self.processes[rank as usize];
        let free = process.stopped_until.max(process.busy_until);
        if free > self.now {
            return self.wake_at(rank, free);
        }
        let Some(task) = process.backlog.pop_front() else { return self.tick(rank) };
        let bytes = match &task {
            Task::Deliver(_, event) if let Event::Received(_, message) = &**event => network::bytes(message),
            _ => 0,
        };
        process.count(bytes);
        process.busy_until = self.now + HANDLING + Duration::from_nanos(bytes as u64 * NANOSECONDS_A_BYTE);
        match task {
            Task::Come(rank) => self.come(rank),
            Task::Connect { rank, to, is_relay } => self.answer_call(rank, to, is_relay),
            Task::Deliver(actor, event) => self.handle(actor, *event),
            Task::Fault(_) | Task::Wake(_) => unreachable!("those do not wait"),
        }
        self.act(rank);
        self.wake_at(rank, self.processes[rank as usize].busy_until);
    }

    fn apply(&mut self, fault: Fault) {
        match fault {
            Fault::Kill(rank) => {
                for actor in
                    [Actor::Root, Actor::Relay(rank), Actor::Rank(rank)].into_iter().filter(|it| it.rank() == rank)
                {
                    self.close_all(actor);
                }
                let process = &mut self.processes[rank as usize];
                process.is_dead = true;
                for task in std::mem::take(&mut process.backlog) {
                    self.agenda.add(self.now, task);
                }
                self.listening.retain(|_, relay| *relay != rank);
            }
            Fault::Stop(rank, length) => {
                let process = &mut self.processes[rank as usize];
                process.stopped_for += (self.now + length).saturating_sub(process.stopped_until.max(self.now));
                process.stopped_until = process.stopped_until.max(self.now + length);
            }
            Fault::Suspend(length) => {
                (0..self.processes.len() as u32).for_each(|rank| self.apply(Fault::Stop(rank, length)));
            }
            Fault::Cut(host, length) => self.cuts.push((host, self.now + length)),
            Fault::Reset(host) => self.reset(host),
            Fault::Wall(host) => self.walled_hosts.push(host),
        }
    }

    fn check(&mut self) {
        let Scenario { faults, hosts, timeout, spread, is_harmless, .. } = self.scenario;
        let victim = if let [(_, Fault::Kill(victim))] = faults[..] { Some(victim) } else { None };
        let limit = *spread + (*timeout + GRACE) * (ROUNDS.len() as u32 + 1);
        for rank in (0..hosts.len()).filter(|&rank| !self.processes[rank].is_dead) {
            let problem = match &self.leaves[rank].outcome {
                None => "still waits".into(),
                Some((ended, _)) if *ended > limit => format!("has waited until {ended:?}"),
                Some((_, Ok(()))) => continue,
                Some((_, Err(error))) if *is_harmless => format!("has an error without a fault: {}", error.message),
                Some((_, Err(error))) => {
                    // The ranks that had called a relay that is lost at once, or that come too late, cannot know.
                    let is_unknown = |blamed: u32, victim: u32| {
                        error.kind == ErrorKind::Timeout
                            && (blamed == 0 || hosts[blamed as usize] == hosts[victim as usize])
                    };
                    match error.rank.zip(victim) {
                        Some((blamed, victim)) if blamed != victim && !is_unknown(blamed, victim) => {
                            format!("blames another than rank {victim}: {}", error.message)
                        }
                        _ => continue,
                    }
                }
            };
            return self.violate(format!("rank {rank} {problem}"));
        }
    }

    fn figures(&self) -> Figures {
        let most = |of: fn(&Process) -> u64| self.processes.iter().map(of).max().unwrap_or(0);
        Figures {
            time: self.leaves.iter().filter_map(|leaf| Some(leaf.outcome.as_ref()?.0)).max().unwrap_or_default(),
            messages: most(|process| process.messages),
            bytes: most(|process| process.bytes),
            sockets: most(|process| process.most_sockets as u64) as usize,
        }
    }
}

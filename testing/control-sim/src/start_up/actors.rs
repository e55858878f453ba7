//! What the runtime does around the tree's state machines: the ranks' search and rounds, and the root's owner.

use std::collections::BTreeMap;
use std::time::Duration;

use tutti_control::meeting::{
    Action, Answer, Arrival, Door, Event, GRACE, Gathering, LinkId, Machine, Message, Parent, Progress, Relay,
};
use tutti_sys::error::{Error, ErrorKind, Report};

use super::{Actor, NANOSECONDS_A_BYTE, StartUp, Task};
use crate::network::HOPS_TO_CONNECT;

/// The rounds of a real job across hosts over TCP. For each rank, each has so many bytes in its part, in the common
/// answer, and in the answer for its host.
pub const ROUNDS: [[usize; 3]; 5] = [[640, 4, 40], [4, 0, 0], [20, 19, 0], [12, 0, 0], [4, 0, 0]];
/// How long the host of another relay gets to answer.
const DIALLING: Duration = Duration::from_secs(2);

/// A rank's own thread.
#[derive(Default)]
pub struct Leaf {
    link: Option<(LinkId, Parent)>,
    round: usize,
    /// When it gives up, on its own clock.
    deadline: Option<Duration>,
    pub outcome: Option<(Duration, Result<(), Report>)>,
}

/// Bytes that start with `number`.
fn stamped(number: u32, bytes: usize) -> Vec<u8> {
    let mut stamped = number.to_le_bytes().to_vec();
    stamped.resize(bytes.max(4), 0);
    stamped
}

fn has_stamp(bytes: &[u8], number: u32) -> bool {
    bytes.starts_with(&number.to_le_bytes())
}

impl StartUp<'_> {
    fn call(&mut self, rank: u32, to: Actor, is_relay: bool) {
        let time = (0..HOPS_TO_CONNECT).fold(self.now, |time, _| self.arrival(Actor::Rank(rank), to, time));
        if is_relay && to != Actor::Root && time > self.now + DIALLING {
            return self.deliver(self.now + DIALLING, Actor::Relay(rank), Event::Dialled(Err("timed out".into())));
        }
        self.agenda.add(time, Task::Connect { rank, to, is_relay });
    }

    /// The rank calls its host's relay if there is one, and otherwise the root.
    pub(super) fn come(&mut self, rank: u32) {
        let deadline = self.clock(rank) + self.scenario.timeout;
        let leaf = &mut self.leaves[rank as usize];
        if leaf.outcome.is_some() {
            return;
        }
        leaf.deadline.get_or_insert(deadline);
        let host = self.host(Actor::Rank(rank));
        let relay = if host == self.host(Actor::Root) { rank } else { *self.listening.entry(host).or_insert(rank) };
        if relay == rank {
            self.call(rank, Actor::Root, false);
        } else if self.relays.contains_key(&relay) {
            self.call(rank, Actor::Relay(relay), false);
        } else {
            self.agenda.add(self.now + Duration::from_millis(50), Task::Come(rank));
        }
    }

    pub(super) fn answer_call(&mut self, rank: u32, to: Actor, is_relay: bool) {
        let host = self.host(to);
        let is_listening = match to {
            Actor::Root => self.is_root_listening,
            _ => self.listening.get(&host) == Some(&to.rank()) && !(is_relay && self.walled_hosts.contains(&host)),
        };
        let is_taken = is_listening && !self.process(to).is_dead;
        if self.processes[rank as usize].is_dead {
            return;
        }
        if is_relay {
            let link = is_taken.then(|| self.connect(Actor::Relay(rank), to)).ok_or_else(|| "refused".to_string());
            return self.deliver(self.now, Actor::Relay(rank), Event::Dialled(link));
        }
        let own_host = self.host(Actor::Rank(rank));
        if !is_taken || self.leaves[rank as usize].outcome.is_some() {
            self.listening.retain(|_, relay| *relay != rank);
            return self.agenda.add(self.now + Duration::from_secs(1), Task::Come(rank));
        }
        let caller = if own_host == host { Actor::Rank(rank) } else { Actor::Relay(rank) };
        let link = self.connect(caller, to);
        self.leaves[rank as usize].link =
            Some((link, if to == Actor::Root { Parent::Root } else { Parent::UnknownRelay }));
        self.deliver(self.now, caller, Event::Dialled(Ok(link)));
    }

    pub(super) fn handle(&mut self, actor: Actor, event: Event) {
        if let Event::Received(link, _) | Event::Closed(link, _) = event {
            if !self.is_open(actor, link) {
                return;
            }
            if matches!(event, Event::Closed(..)) {
                self.close(actor, link);
            }
        }
        let clock = self.clock(actor.rank());
        match (actor, event) {
            (Actor::Root, event) => self.root.handle(event, clock),
            (Actor::Relay(rank), event) if let Some(relay) = self.relays.get_mut(&rank) => relay.handle(event, clock),
            (Actor::Relay(rank), Event::Dialled(Ok(uplink))) => {
                let door = Door { is_tcp: true, address: rank.to_string() };
                self.relays.insert(rank, Relay::new(rank, uplink, true, Some(door), self.scenario.timeout, clock));
                let link = self.connect(Actor::Rank(rank), actor);
                self.leaves[rank as usize].link = Some((link, Parent::Root));
                self.take_turn(rank);
            }
            (Actor::Relay(_), _) => unreachable!("a relay's first event is its connection to the root"),
            (Actor::Rank(rank), event) => self.handle_as_rank(rank, event),
        }
    }

    fn take_turn(&mut self, rank: u32) {
        let timeout = self.scenario.timeout;
        let deadline = self.clock(rank) + timeout + GRACE;
        let leaf = &mut self.leaves[rank as usize];
        let (link, _) = leaf.link.expect("it has connected");
        leaf.deadline = Some(deadline);
        let part = stamped(rank, ROUNDS[leaf.round][0]);
        let size = self.scenario.hosts.len() as u32;
        let message = match leaf.round {
            0 => {
                let arrival =
                    Arrival { rank, size, terms: 0, is_faulty: false, timeout, first_warning: None, part, via: None };
                Message::Arrivals(vec![arrival])
            }
            _ => Message::Parts(vec![(rank, part)]),
        };
        self.send(Actor::Rank(rank), link, message);
    }

    fn handle_as_rank(&mut self, rank: u32, event: Event) {
        let host = self.host(Actor::Rank(rank));
        let leaf = &mut self.leaves[rank as usize];
        let Some((_, parent)) = &mut leaf.link else { return };
        match event {
            Event::Dialled(_) => self.take_turn(rank),
            Event::Received(_, Message::Adopted { by, .. }) => *parent = by,
            Event::Received(_, Message::Answer(answer)) => {
                let is_own = match &answer.particular[..] {
                    [(ranks, bytes)] => *ranks == [rank] && has_stamp(bytes, host),
                    others => others.is_empty() && ROUNDS[leaf.round][2] == 0,
                };
                let is_right = is_own && has_stamp(&answer.common, leaf.round as u32);
                leaf.round += 1;
                if !is_right {
                    self.violate(format!("rank {rank} has got a wrong answer"));
                }
                if answer.next_round.is_some() { self.take_turn(rank) } else { self.end(rank, Ok(())) }
            }
            Event::Received(_, Message::Failed(cause)) => self.end(rank, Err(cause)),
            Event::Closed(_, cause) => {
                let error = parent.lost(rank, Some(&cause));
                self.end(rank, Err(error));
            }
            other => self.violate(format!("rank {rank} has got {other:?}")),
        }
    }

    fn end(&mut self, rank: u32, outcome: Result<(), Report>) {
        let clock = self.clock(rank);
        let leaf = &mut self.leaves[rank as usize];
        leaf.outcome.get_or_insert((clock, outcome));
        leaf.deadline = None;
        self.close_all(Actor::Rank(rank));
    }

    /// Lets the threads of a process act on the time.
    pub(super) fn tick(&mut self, rank: u32) {
        let clock = self.clock(rank);
        let leaf = &self.leaves[rank as usize];
        if leaf.deadline.is_some_and(|deadline| deadline <= clock) {
            let parent = leaf.link.map_or(Parent::Root, |(_, parent)| parent);
            self.end(rank, Err(parent.lost(rank, None)));
        }
        let mut wakes = Vec::from_iter(self.leaves[rank as usize].deadline);
        wakes.extend(self.relays.get_mut(&rank).and_then(|relay| relay.tick(clock)));
        if rank == 0 && !self.root.has_ended() {
            self.root.tick(clock);
            self.decide();
            wakes.extend(self.root.tick(clock));
        }
        self.act(rank);
        if let Some(wake) = wakes.into_iter().min() {
            self.wake_at(rank, self.now + wake.saturating_sub(clock));
        }
    }

    /// Carries out what the nodes of a process ask for.
    pub(super) fn act(&mut self, rank: u32) {
        for actor in [Actor::Root, Actor::Relay(rank)].into_iter().filter(|actor| actor.rank() == rank) {
            while let Some(action) = self.machine(actor).and_then(|machine| machine.poll()) {
                match action {
                    Action::Send(link, message) => self.send(actor, link, message),
                    Action::Close(link) => self.close(actor, link),
                    Action::Dial(door) => {
                        let parent = door.map(|door| Actor::Relay(door.address.parse().expect("it is a rank")));
                        self.call(rank, parent.unwrap_or(Actor::Root), true);
                    }
                    Action::StopListening if actor == Actor::Root => self.is_root_listening = false,
                    Action::StopListening => _ = self.listening.remove(&self.host(actor)),
                }
            }
            if self.machine(actor).is_some_and(|machine| machine.has_ended()) {
                self.close_all(actor);
            }
        }
    }

    fn machine(&mut self, actor: Actor) -> Option<&mut dyn Machine> {
        if actor == Actor::Root { Some(&mut self.root) } else { Some(self.relays.get_mut(&actor.rank())?) }
    }

    /// The root's owner ends a round, once it is complete.
    fn decide(&mut self) {
        let hosts = &self.scenario.hosts;
        let parts = match self.root.progress() {
            None | Some(Progress::Warning(..)) => return,
            Some(Progress::Collected(parts)) => parts,
            Some(Progress::Gathered(Gathering { loss: Some(loss), .. })) => Err(loss),
            Some(Progress::Gathered(Gathering { arrivals, .. })) => {
                match (0..hosts.len()).find(|&at| arrivals.get(at).is_none_or(|arrival| arrival.rank as usize != at)) {
                    Some(rank) => {
                        Err(Error::blaming(rank, ErrorKind::Timeout, format!("rank {rank} did not join")).report())
                    }
                    None => Ok(arrivals.into_iter().map(|arrival| arrival.part).collect()),
                }
            }
        };
        let parts = match parts {
            Ok(parts) => parts,
            Err(cause) => return self.root.fail(&cause),
        };
        if parts.len() != hosts.len() || !(0..).zip(&parts).all(|(rank, part)| has_stamp(part, rank)) {
            self.violate(format!("the root has got wrong parts in round {}", self.round));
        }
        let [part, common, particular] = ROUNDS[self.round];
        let mut by_host = BTreeMap::<_, Vec<_>>::new();
        for (rank, &host) in (0..).zip(hosts).filter(|_| particular > 0) {
            by_host.entry(host).or_default().push(rank);
        }
        let answer = Answer {
            common: stamped(self.round as u32, common * hosts.len()).into(),
            particular: by_host
                .into_iter()
                .map(|(host, ranks)| (ranks.clone(), stamped(host, particular * ranks.len())))
                .collect(),
            next_round: (self.round + 1 < ROUNDS.len()).then_some(self.scenario.timeout),
        };
        self.round += 1;
        // It reads every part, and writes the answer.
        let work = ((part + common + particular) * hosts.len()) as u64 * NANOSECONDS_A_BYTE;
        self.processes[0].busy_until = self.now + Duration::from_nanos(work);
        self.root.answer(answer, self.clock(0));
    }
}

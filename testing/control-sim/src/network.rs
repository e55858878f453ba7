//! What TCP does between the processes: through cuts, firewalls, stops and deaths.

use std::collections::VecDeque;
use std::time::Duration;

use tutti_control::{DialError, Ending, Event, Keepalive, Message, WatchId, WatchMessage};
use tutti_sys::rank::WorldRank;

use crate::scenario::{Bug, Filter};
use crate::world::{Task, World};

/// How long a dial waits for the other host.
const DIALLING: Duration = Duration::from_secs(1);
/// A new connection takes this many hops: TCP's handshake, and then Tutti's.
pub const HOPS_TO_CONNECT: u32 = 6;
/// The bytes that a network card sends in a microsecond: 25 Gbit/s.
pub const BYTES_A_MICROSECOND: f64 = 3125.0;

pub enum Packet {
    Data(WatchMessage),
    Fin,
    Reset,
}

/// One end of a watch. Its id is twice the watch's number, plus its side.
pub struct End {
    pub rank: u32,
    /// Its kernel still knows the connection.
    is_open: bool,
    /// What its kernel has yet to get across.
    outbound: VecDeque<Packet>,
    /// Since when the other host has not answered it.
    silent_since: Option<Duration>,
    is_probing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    Up,
    Dropping,
    Rejecting,
}

impl World<'_> {
    /// What happens to a packet from one rank to another.
    fn path(&self, from: u32, to: u32) -> Path {
        let [from, to] = [from, to].map(|rank| self.scenario.hosts[rank as usize]);
        let mut path =
            if self.dark_hosts.contains(&from) || self.dark_hosts.contains(&to) { Path::Dropping } else { Path::Up };
        for (hosts, filter) in self.cuts.iter().flatten() {
            let is_inside = hosts.contains(&from);
            match filter {
                _ if is_inside == hosts.contains(&to) => {}
                Filter::Reject if path == Path::Up => path = Path::Rejecting,
                Filter::Reject => {}
                Filter::DropOneWay if !is_inside => {}
                Filter::Drop | Filter::DropOneWay => path = Path::Dropping,
            }
        }
        path
    }

    /// The same for a packet and its answer.
    fn round_trip(&self, from: u32, to: u32) -> Path {
        match self.path(from, to) {
            Path::Up => self.path(to, from),
            other => other,
        }
    }

    fn hop(&mut self) -> Duration {
        self.scenario.latency + self.scenario.jitter.mul_f64(self.random.f64())
    }

    /// Why a dial would fail now, and how long that would take to show.
    fn dial_error(&mut self, from: u32, to: u32) -> Option<(DialError, Duration)> {
        match self.round_trip(from, to) {
            Path::Dropping => Some((DialError::Unanswered, DIALLING)),
            Path::Up if self.exits[to as usize].is_none() => None,
            _ => Some((DialError::Refused, 2 * self.hop())),
        }
    }

    pub fn send(&mut self, from: u32, to: u32, message: Message) {
        let bytes = if self.measures { postcard::to_stdvec(&message).expect("it encodes").len() } else { 0 };
        self.processes[from as usize].count_message(to, bytes);
        self.processes[to as usize].count_message(from, bytes);
        // The driver may have a connection from before, which holds the message through an outage or loses it.
        let is_connected = self.scenario.jitter > Duration::ZERO && self.random.bool();
        match self.dial_error(from, to) {
            Some(_) if is_connected && self.round_trip(from, to) != Path::Dropping => {}
            Some((error, delay)) if !is_connected => {
                self.deliver(delay, from, Event::Undelivered(WorldRank(to), error))
            }
            _ => {
                let hops = if is_connected { 1 } else { HOPS_TO_CONNECT };
                let delay = self.hop() * hops + Duration::from_secs_f64(bytes as f64 / BYTES_A_MICROSECOND / 1e6);
                self.schedule(delay, Task::Transmit { from, to, message: Box::new(message), tries: 0 });
            }
        }
    }

    /// TCP sends again at doubling intervals.
    pub fn transmit(&mut self, from: u32, to: u32, message: Box<Message>, tries: u32) {
        match self.path(from, to) {
            Path::Up => self.deliver(Duration::ZERO, to, Event::Received(WorldRank(from), *message)),
            Path::Dropping if tries < 7 => {
                self.schedule(
                    Duration::from_millis(200 << tries),
                    Task::Transmit { from, to, message, tries: tries + 1 },
                );
            }
            _ => {}
        }
    }

    pub fn open_watch(&mut self, from: u32, to: u32) {
        let is_redial = self.processes[from as usize].timed_out.contains(&to);
        let error = self.dial_error(from, to);
        match error
            .or((self.scenario.bug == Some(Bug::NoRedial) && is_redial).then_some((DialError::Unanswered, DIALLING)))
        {
            Some((error, delay)) => self.deliver(delay, from, Event::WatchFailed(WorldRank(to), error)),
            None => {
                let delay = self.hop() * HOPS_TO_CONNECT;
                self.schedule(delay, Task::Connect { from, to });
            }
        }
    }

    /// Completes a dial, once both processes run.
    pub fn connect(&mut self, from: u32, to: u32) {
        if self.exits[from as usize].is_some() {
            return;
        }
        if self.dial_error(from, to).is_some() {
            return self.deliver(Duration::ZERO, from, Event::WatchFailed(WorldRank(to), DialError::Inconclusive));
        }
        if [from, to].iter().any(|&rank| self.processes[rank as usize].is_stopped()) {
            self.deliver(Duration::ZERO, from, Event::Reached(WorldRank(to)));
            return self.schedule(DIALLING, Task::Connect { from, to });
        }
        for (rank, peer) in [(from, to), (to, from)] {
            let id = self.ends.len() as WatchId;
            self.ends.push(End {
                rank,
                is_open: true,
                outbound: VecDeque::new(),
                silent_since: None,
                is_probing: false,
            });
            self.processes[rank as usize].watches.push(id);
            self.deliver(Duration::ZERO, rank, Event::WatchOpened(id, WorldRank(peer)));
        }
    }

    pub fn write(&mut self, id: WatchId, packet: Packet) {
        if self.ends[id as usize].is_open {
            self.ends[id as usize].outbound.push_back(packet);
            let delay = self.hop();
            self.schedule(delay, Task::Exchange(id));
        }
    }

    /// Has the kernels probe every watch, since the network has changed.
    pub fn start_probes(&mut self) {
        let interval = Keepalive::new(self.scenario.timeout).interval;
        for id in 0..self.ends.len() {
            let end = &self.ends[id];
            if end.is_open && !end.is_probing && self.round_trip(end.rank, self.ends[id ^ 1].rank) != Path::Up {
                // The last probe that was answered lies up to an interval back.
                let elapsed = interval.mul_f64(self.random.f64());
                self.ends[id].silent_since = Some(self.now.saturating_sub(elapsed));
                self.probe_after(id as WatchId, interval - elapsed);
            }
        }
    }

    fn probe_after(&mut self, id: WatchId, delay: Duration) {
        if !std::mem::replace(&mut self.ends[id as usize].is_probing, true) {
            self.schedule(delay, Task::Probe(id));
        }
    }

    pub fn probe(&mut self, id: WatchId) {
        self.ends[id as usize].is_probing = false;
        self.exchange(id);
    }

    /// One end's kernel sends what it has, or else a keepalive.
    pub fn exchange(&mut self, id: WatchId) {
        let own = id as usize;
        let [from, to] = [own, own ^ 1].map(|end| self.ends[end].rank);
        if !self.ends[own].is_open || self.dark_hosts.contains(&self.scenario.hosts[from as usize]) {
            return;
        }
        let was_open = self.ends[own ^ 1].is_open;
        if self.path(from, to) == Path::Up && was_open {
            for packet in std::mem::take(&mut self.ends[own].outbound) {
                match packet {
                    Packet::Data(message) => self.deliver(Duration::ZERO, to, Event::WatchReceived(id ^ 1, message)),
                    Packet::Fin => self.end_watch(id ^ 1, Ending::Closed),
                    Packet::Reset => self.end_watch(id ^ 1, Ending::Reset),
                }
            }
        }
        let Keepalive { interval, limit } = Keepalive::new(self.scenario.timeout);
        match self.round_trip(from, to) {
            Path::Up if self.ends[own ^ 1].is_open => self.ends[own].silent_since = None,
            // A kernel answers a packet of a connection that it has forgotten with a reset.
            Path::Up | Path::Rejecting => self.end_watch(id, Ending::Reset),
            Path::Dropping if self.now - *self.ends[own].silent_since.get_or_insert(self.now) >= limit => {
                self.processes[from as usize].timed_out.push(to);
                self.end_watch(id, Ending::TimedOut);
            }
            Path::Dropping => self.probe_after(id, interval),
        }
    }

    /// Tells the process at one end. The other end finds out with its next probe.
    pub fn end_watch(&mut self, id: WatchId, ending: Ending) {
        if !std::mem::replace(&mut self.ends[id as usize].is_open, false) {
            return;
        }
        let is_misread = ending == Ending::Reset && self.scenario.bug == Some(Bug::ResetIsDeath);
        let rank = self.ends[id as usize].rank;
        self.deliver(Duration::ZERO, rank, Event::WatchEnded(id, if is_misread { Ending::Closed } else { ending }));
        if self.ends[id as usize ^ 1].is_open {
            self.probe_after(id ^ 1, Keepalive::new(self.scenario.timeout).interval);
        }
    }
}

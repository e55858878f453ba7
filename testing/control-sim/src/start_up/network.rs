//! The connections of a start-up. Each delivers in order, or not at all.

use std::time::Duration;

use tutti_control::meeting::{Event, LinkId, Message};

use super::{Actor, StartUp, Task};
use crate::network::BYTES_A_MICROSECOND;
use crate::scenario::up_to;

const HOP: Duration = Duration::from_micros(50);

pub struct Link {
    ends: [Actor; 2],
    /// Whether each end has closed it.
    is_closed: [bool; 2],
    /// When the last packet towards each end arrives.
    arrivals: [Duration; 2],
}

/// About what the message takes in postcard's encoding.
pub fn bytes(message: &Message) -> usize {
    match message {
        Message::Arrivals(arrivals) => arrivals.iter().map(|arrival| 32 + arrival.part.len()).sum(),
        Message::Parts(parts) => parts.iter().map(|(_, part)| 5 + part.len()).sum(),
        Message::Answer(answer) => {
            let particular = answer.particular.iter().map(|(ranks, bytes)| 3 * ranks.len() + bytes.len());
            16 + answer.common.len() + particular.sum::<usize>()
        }
        _ => 48,
    }
}

impl StartUp<'_> {
    /// When a packet that leaves at `time` arrives. After an outage it is sent again within a second.
    pub(super) fn arrival(&mut self, from: Actor, to: Actor, time: Duration) -> Duration {
        let hosts = [from, to].map(|actor| self.host(actor));
        let ends = self.cuts.iter().filter(|(host, _)| hosts[0] != hosts[1] && hosts.contains(host)).map(|cut| cut.1);
        let time = match ends.max().filter(|&end| end > time) {
            Some(end) => end + up_to(&mut self.random, Duration::from_secs(1)),
            None => time,
        };
        time + HOP + up_to(&mut self.random, self.scenario.jitter)
    }

    /// Connects to a node that is listening.
    pub(super) fn connect(&mut self, from: Actor, to: Actor) -> LinkId {
        self.links.push(Link { ends: [from, to], is_closed: [false; 2], arrivals: [self.now; 2] });
        let link = self.links.len() as LinkId;
        for actor in [from, to] {
            let process = self.process(actor);
            process.links.push(link);
            process.sockets += 1;
            process.most_sockets = process.most_sockets.max(process.sockets);
        }
        self.deliver(self.now, to, Event::Accepted(link));
        link
    }

    /// Has the other end of `link` get `event` after all that `from` has sent before.
    fn carry(&mut self, from: Actor, link: LinkId, bytes: usize, event: Event) {
        let at = link as usize - 1;
        let side = usize::from(self.links[at].ends[0] == from);
        let to = self.links[at].ends[side];
        let process = self.process(from);
        process.count(bytes);
        process.sending_until = process.sending_until.max(process.busy_until)
            + Duration::from_secs_f64(bytes as f64 / BYTES_A_MICROSECOND / 1e6);
        let sent = process.sending_until.max(self.now);
        let time = self.arrival(from, to, sent).max(self.links[at].arrivals[side]);
        self.links[at].arrivals[side] = time;
        self.deliver(time, to, event);
    }

    pub(super) fn deliver(&mut self, time: Duration, to: Actor, event: Event) {
        self.agenda.add(time, Task::Deliver(to, Box::new(event)));
    }

    pub(super) fn is_open(&self, actor: Actor, link: LinkId) -> bool {
        let Link { ends, is_closed, .. } = &self.links[link as usize - 1];
        ends.contains(&actor) && !is_closed[usize::from(ends[1] == actor)]
    }

    pub(super) fn send(&mut self, from: Actor, link: LinkId, message: Message) {
        if self.is_open(from, link) {
            self.carry(from, link, bytes(&message), Event::Received(link, message));
        }
    }

    pub(super) fn close(&mut self, from: Actor, link: LinkId) {
        if self.is_open(from, link) {
            let Link { ends, is_closed, .. } = &mut self.links[link as usize - 1];
            is_closed[usize::from(ends[1] == from)] = true;
            self.process(from).sockets -= 1;
            self.carry(from, link, 0, Event::Closed(link, "it closed the connection".into()));
        }
    }

    pub(super) fn close_all(&mut self, actor: Actor) {
        for link in self.process(actor).links.clone() {
            self.close(actor, link);
        }
    }

    /// Resets one of the connections between `host` and another.
    pub(super) fn reset(&mut self, host: u32) {
        let crosses = |&at: &usize| self.links[at].ends.iter().filter(|&&end| self.host(end) == host).count() == 1;
        let crossing = Vec::from_iter((0..self.links.len()).filter(crosses));
        if let Some(at) = self.random.choice(crossing) {
            for end in self.links[at].ends {
                self.deliver(self.now, end, Event::Closed(at as LinkId + 1, "reset".into()));
            }
        }
    }
}

//! The node that serves the ranks of one host, and perhaps some other relays.

use std::time::Duration;

use tutti_sys::error::{ErrorKind, Report};
use tutti_sys::rank::Rank;

use super::message::{Action, Arrival, Door, Event, LinkId, Message};
use super::subtree::Subtree;
use super::{GRACE, Machine, Parent};
use crate::{Time, earlier};

/// The least time between two messages of arrivals, so that the root does not get one for each rank.
const BATCHING: Duration = Duration::from_millis(10);

/// See the module's description.
pub struct Relay {
    /// The rank in whose process it runs.
    own: Rank,
    is_tcp: bool,
    subtree: Subtree,
    /// The connection to the parent, unless one is being made.
    uplink: Option<LinkId>,
    parent: Parent,
    is_adopted: bool,
    /// The root's name for the first connection.
    via: Option<LinkId>,
    /// The arrivals that have not been passed on, and when they may be.
    arrivals: Vec<Arrival>,
    next_batch: Time,
    /// When the ranks began to wait for the next answer, and how long they wait.
    waiting: (Time, Duration),
    /// The first fault below it, and when it was found.
    fault: Option<(Report, Time)>,
}

impl Relay {
    /// For rank `own`, which has just reached the root by `uplink`, and waits for the others for `timeout`.
    pub fn new(own: Rank, uplink: LinkId, is_tcp: bool, door: Option<Door>, timeout: Duration, now: Time) -> Self {
        let mut subtree = Subtree::default();
        subtree.depth = 1;
        subtree.actions.push_back(Action::Send(uplink, Message::Relay { rank: own, is_tcp, door, insists: false }));
        Self {
            own,
            is_tcp,
            subtree,
            uplink: Some(uplink),
            parent: Parent::Root,
            is_adopted: false,
            via: None,
            arrivals: Vec::new(),
            next_batch: now,
            waiting: (now, timeout),
            fault: None,
        }
    }

    fn send_up(&mut self, message: Message) {
        self.subtree.actions.extend(self.uplink.map(|link| Action::Send(link, message)));
    }

    /// The root decides what all are told, so that they all get the same error.
    fn report(&mut self, fault: Report, now: Time) {
        if self.fault.is_none() {
            self.fault = Some((fault, now));
            self.pass_on(now);
        }
    }

    /// Sends what has waited for a parent, or for its turn.
    fn pass_on(&mut self, now: Time) {
        if !self.is_adopted {
            return;
        }
        if !self.arrivals.is_empty() {
            let mut arrivals = std::mem::take(&mut self.arrivals);
            arrivals.iter_mut().for_each(|arrival| arrival.via = arrival.via.or(self.via));
            self.send_up(Message::Arrivals(arrivals));
            self.next_batch = now + BATCHING;
        }
        if let Some((fault, _)) = &self.fault {
            self.send_up(Message::Failed(fault.clone()));
        }
    }

    /// A relay that cannot be reached from here may still be sound, so the root is asked before anybody is blamed.
    fn lose_parent(&mut self, cause: &str) {
        self.uplink = None;
        if self.is_adopted || self.parent == Parent::Root {
            return self.subtree.fail(&self.parent.lost(self.own, Some(cause)));
        }
        self.parent = Parent::Root;
        self.subtree.actions.push_back(Action::Dial(None));
    }

    fn receive_from_parent(&mut self, link: LinkId, message: Message, now: Time) {
        match message {
            Message::Redirect(rank, door, via) => {
                self.uplink = None;
                self.parent = Parent::Relay(rank);
                self.via = Some(via);
                self.subtree.actions.extend([Action::Close(link), Action::Dial(Some(door))]);
            }
            Message::Adopted { depth, link, .. } => {
                self.is_adopted = true;
                self.subtree.depth = depth + 1;
                self.via = self.via.or(Some(link));
                self.pass_on(now);
            }
            Message::Answer(answer) => {
                self.waiting = (now, answer.next_round.unwrap_or_default());
                self.subtree.answer(answer, now);
            }
            Message::Failed(cause) => self.subtree.fail(&cause),
            _ => self.lose_parent("it sent a message out of turn"),
        }
    }

    fn receive_from_child(&mut self, link: LinkId, message: Message, now: Time) {
        match message {
            Message::Relay { rank, .. } => self.subtree.adopt(link, rank, Parent::Relay(self.own)),
            Message::Arrivals(arrivals) => {
                self.subtree.route(link, &arrivals, Parent::Relay(self.own));
                self.arrivals.extend(arrivals);
            }
            Message::Parts(parts) => {
                if let Some(parts) = self.subtree.collect(link, parts) {
                    self.send_up(Message::Parts(parts));
                }
            }
            Message::Failed(fault) => self.report(fault, now),
            _ => {}
        }
    }
}

impl Machine for Relay {
    fn handle(&mut self, event: Event, now: Time) {
        match event {
            _ if self.has_ended() => {}
            Event::Accepted(link) => self.subtree.accept(link),
            Event::Dialled(Ok(link)) => {
                self.uplink = Some(link);
                self.send_up(Message::Relay { rank: self.own, is_tcp: self.is_tcp, door: None, insists: true });
            }
            // The root also ends when another rank has failed the start-up, so this blames nobody.
            Event::Dialled(Err(cause)) if self.parent == Parent::Root => {
                let message = format!(
                    "start-up ended before rank {} had joined it; another rank has failed, or rank 0 is out of reach: {cause}",
                    self.own
                );
                self.subtree.fail(&Report { kind: ErrorKind::PeerLost, rank: None, message });
            }
            Event::Dialled(Err(cause)) => self.lose_parent(&cause),
            Event::Received(link, message) if Some(link) == self.uplink => self.receive_from_parent(link, message, now),
            Event::Received(link, message) => self.receive_from_child(link, message, now),
            Event::Closed(link, cause) if Some(link) == self.uplink => self.lose_parent(&cause),
            Event::Closed(link, cause) => {
                if let Some(fault) = self.subtree.lose(link, &cause) {
                    self.report(fault, now);
                }
            }
        }
    }

    fn tick(&mut self, now: Time) -> Option<Time> {
        if let Some(fault) = self.subtree.overdue(now) {
            self.report(fault, now);
        }
        if !self.arrivals.is_empty() && self.next_batch <= now {
            self.pass_on(now);
        }
        // It gives up after the root would have, and before the nodes and ranks below it, which would blame it.
        let (since, timeout) = self.waiting;
        let deadline = since + timeout + GRACE - GRACE / (2 << self.subtree.depth.min(16));
        let deadline = self.fault.as_ref().map_or(deadline, |&(_, found)| deadline.min(found + 2 * GRACE));
        if deadline <= now && !self.has_ended() {
            let fault = self.fault.take().map(|(fault, _)| fault);
            self.subtree.fail(&fault.unwrap_or_else(|| self.parent.lost(self.own, None)));
        }
        let batch = (self.is_adopted && !self.arrivals.is_empty()).then_some(self.next_batch);
        earlier(earlier(batch, self.subtree.deadline), Some(deadline)).filter(|_| !self.has_ended())
    }

    fn poll(&mut self) -> Option<Action> {
        self.subtree.actions.pop_front()
    }

    fn has_ended(&self) -> bool {
        self.subtree.has_ended
    }
}

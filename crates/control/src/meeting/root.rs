//! The top of the tree. It gives each relay a parent, and tells its owner when a round is complete.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use tutti_sys::error::Report;
use tutti_sys::rank::Rank;

use super::message::{Action, Answer, Arrival, Door, Event, LinkId, Message};
use super::subtree::Subtree;
use super::{FAN_OUT, GRACE, Machine, Parent};
use crate::{Time, earlier};

/// The ranks that have come, once all have, time is up, or something is wrong.
pub struct Gathering {
    /// In rank order.
    pub arrivals: Vec<Arrival>,
    /// The shortest of their timeouts.
    pub timeout: Duration,
    /// The first loss of a rank that had come.
    pub loss: Option<Report>,
}

/// What the root has to tell its owner. After all but a warning, the owner [answers](Root::answer) or
/// [fails](Root::fail).
pub enum Progress {
    /// These ranks have not come after so long, and there is no timeout.
    Warning(Vec<Rank>, Duration),
    /// The first round has ended.
    Gathered(Gathering),
    /// A later round has ended with each rank's part in order, or with an error.
    Collected(Result<Vec<Vec<u8>>, Report>),
}

/// The first round, while it lasts.
struct Joining {
    gathering: Gathering,
    ranks: HashSet<Rank>,
    expected: usize,
    deadline: Time,
    /// When the first rank came, and how long after that the next warning is due.
    warning: Option<(Time, Duration)>,
}

/// The parents for the relays that come over one kind of connection.
#[derive(Default)]
struct Parents {
    /// How many children the first of them has been given. The root comes before those in the queue.
    children: usize,
    is_root_full: bool,
    queue: VecDeque<(Rank, Door)>,
}

impl Parents {
    /// The relay that is to be the next parent, unless the root is.
    fn next(&mut self) -> Option<(Rank, Door)> {
        if self.children >= FAN_OUT && self.queue.len() > usize::from(self.is_root_full) {
            self.children = 0;
            if std::mem::replace(&mut self.is_root_full, true) {
                self.queue.pop_front();
            }
        }
        self.children += 1;
        self.queue.front().filter(|_| self.is_root_full).cloned()
    }
}

/// See the module's description.
pub struct Root {
    subtree: Subtree,
    joining: Option<Joining>,
    /// For those on this machine, and for those that come over TCP.
    parents: [Parents; 2],
    most_ranks: usize,
    progress: VecDeque<Progress>,
}

impl Root {
    /// It waits for ranks until `deadline` at most, and for no more than `most_ranks`.
    pub fn new(deadline: Time, most_ranks: usize) -> Self {
        let gathering = Gathering { arrivals: Vec::new(), timeout: deadline, loss: None };
        let joining = Joining { gathering, ranks: HashSet::new(), expected: 1, deadline, warning: None };
        let (subtree, parents, progress) = Default::default();
        Self { subtree, joining: Some(joining), parents, most_ranks, progress }
    }

    /// The next thing to tell the owner.
    pub fn progress(&mut self) -> Option<Progress> {
        self.progress.pop_front()
    }

    /// Ends a round.
    pub fn answer(&mut self, answer: Answer, now: Time) {
        self.subtree.answer(answer, now);
    }

    /// Tells all ranks that have come why the start-up fails.
    pub fn fail(&mut self, cause: &Report) {
        self.subtree.fail(cause);
    }

    fn place(&mut self, link: LinkId, rank: Rank, is_tcp: bool, door: Option<Door>, insists: bool) {
        let parents = &mut self.parents[usize::from(is_tcp)];
        match if insists { None } else { parents.next() } {
            Some((parent, theirs)) => self.subtree.dismiss(link, Message::Redirect(parent, theirs, link)),
            None => self.subtree.adopt(link, rank, Parent::Root),
        }
        parents.queue.extend(door.map(|door| (rank, door)));
    }

    fn arrive(&mut self, link: LinkId, arrivals: Vec<Arrival>, now: Time) {
        let Some(joining) = &mut self.joining else { return };
        self.subtree.route(link, &arrivals, Parent::Root);
        for mut arrival in arrivals {
            let Gathering { arrivals, timeout, .. } = &mut joining.gathering;
            let differs =
                arrivals.first().is_some_and(|first| (first.size, first.terms) != (arrival.size, arrival.terms));
            let is_wrong = !joining.ranks.insert(arrival.rank) || arrival.is_faulty || differs;
            *timeout = if arrivals.is_empty() { arrival.timeout } else { arrival.timeout.min(*timeout) };
            joining.deadline = joining.deadline.min(now + if is_wrong { GRACE.min(*timeout) } else { *timeout });
            joining.expected = joining.expected.max(self.most_ranks.min(arrival.size as usize));
            joining.warning = joining.warning.or(arrival.first_warning.map(|waited| (now, waited)));
            arrival.via = arrival.via.or(Some(link));
            arrivals.push(arrival);
        }
    }

    fn note_fault(&mut self, fault: Report, now: Time) {
        match &mut self.joining {
            Some(joining) => {
                joining.gathering.loss.get_or_insert(fault);
                joining.deadline = joining.deadline.min(now + GRACE);
            }
            None => self.progress.push_back(Progress::Collected(Err(fault))),
        }
    }
}

impl Machine for Root {
    fn handle(&mut self, event: Event, now: Time) {
        match event {
            _ if self.has_ended() => {}
            Event::Accepted(link) => self.subtree.accept(link),
            Event::Received(link, Message::Relay { rank, is_tcp, door, insists }) => {
                self.place(link, rank, is_tcp, door, insists);
            }
            Event::Received(link, Message::Arrivals(arrivals)) => self.arrive(link, arrivals, now),
            Event::Received(link, Message::Parts(parts)) => {
                if let Some(mut parts) = self.subtree.collect(link, parts) {
                    parts.sort_unstable_by_key(|&(rank, _)| rank);
                    self.progress.push_back(Progress::Collected(Ok(parts.into_iter().map(|(_, part)| part).collect())));
                }
            }
            Event::Received(_, Message::Failed(fault)) => self.note_fault(fault, now),
            Event::Closed(link, cause) => {
                if let Some(fault) = self.subtree.lose(link, &cause) {
                    self.note_fault(fault, now);
                }
            }
            Event::Dialled(_) | Event::Received(..) => {}
        }
    }

    fn tick(&mut self, now: Time) -> Option<Time> {
        if let Some(fault) = self.subtree.overdue(now) {
            self.note_fault(fault, now);
        }
        if let Some(mut joining) = self.joining.take_if(|it| it.ranks.len() >= it.expected || it.deadline <= now) {
            joining.gathering.arrivals.sort_by_key(|arrival| arrival.rank);
            self.progress.push_back(Progress::Gathered(joining.gathering));
        }
        let Some(Joining { ranks, expected, deadline, warning, .. }) = &mut self.joining else {
            return self.subtree.deadline;
        };
        if let Some((_, waited)) = warning.as_mut().filter(|(since, waited)| now >= *since + *waited) {
            let missing = (0..*expected as Rank).filter(|rank| !ranks.contains(rank)).collect();
            self.progress.push_back(Progress::Warning(missing, *waited));
            *waited *= 2;
        }
        earlier(Some(*deadline), warning.map(|(since, waited)| since + waited))
    }

    fn poll(&mut self) -> Option<Action> {
        self.subtree.actions.pop_front()
    }

    fn has_ended(&self) -> bool {
        self.subtree.has_ended
    }
}

//! A node's children, which are ranks and relays: it collects their parts, and deals out the answers.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use tutti_sys::error::{Error, ErrorKind, Report};
use tutti_sys::rank::Rank;

use super::message::{Action, Answer, Arrival, LinkId, Message};
use super::{GRACE, Parent};
use crate::Time;

/// What the root and the relays have in common.
#[derive(Default)]
pub struct Subtree {
    /// The node's distance from the root.
    pub depth: u32,
    /// The connections that have not said what they are.
    strangers: BTreeSet<LinkId>,
    /// Each with its rank, or that of the relay's process.
    children: BTreeMap<LinkId, Rank>,
    /// The child through which each rank has come.
    routes: HashMap<Rank, LinkId>,
    /// The children that owe their parts, and when their time is up.
    silent: BTreeSet<LinkId>,
    pub deadline: Option<Time>,
    parts: Vec<(Rank, Vec<u8>)>,
    pub has_answered: bool,
    pub has_ended: bool,
    pub actions: VecDeque<Action>,
}

impl Subtree {
    pub fn accept(&mut self, link: LinkId) {
        self.strangers.insert(link);
    }

    /// Makes a stranger a child of this node, which is `by`.
    pub fn adopt(&mut self, link: LinkId, rank: Rank, by: Parent) {
        if self.strangers.remove(&link) {
            self.children.insert(link, rank);
            self.actions.push_back(Action::Send(link, Message::Adopted { by, depth: self.depth, link }));
        }
    }

    /// Ends the dealings with a stranger by `message`.
    pub fn dismiss(&mut self, link: LinkId, message: Message) {
        if self.strangers.remove(&link) {
            self.actions.extend([Action::Send(link, message), Action::Close(link)]);
        }
    }

    /// Takes note of the ranks that have come through `link`. If that was a stranger, it is a rank.
    pub fn route(&mut self, link: LinkId, arrivals: &[Arrival], by: Parent) {
        for arrival in arrivals {
            self.adopt(link, arrival.rank, by);
            self.routes.insert(arrival.rank, link);
        }
    }

    /// Returns the error, if that was a child.
    pub fn lose(&mut self, link: LinkId, cause: &str) -> Option<Report> {
        self.strangers.remove(&link);
        let rank = self.children.remove(&link)?;
        Some(
            Error::blaming(rank, ErrorKind::PeerLost, format!("rank {rank} was lost during start-up: {cause}"))
                .report(),
        )
    }

    /// Takes a child's parts. Returns those of all children, if that was the last.
    pub fn collect(&mut self, link: LinkId, parts: Vec<(Rank, Vec<u8>)>) -> Option<Vec<(Rank, Vec<u8>)>> {
        self.silent.take(&link)?;
        self.parts.extend(parts);
        self.deadline.take_if(|_| self.silent.is_empty())?;
        Some(std::mem::take(&mut self.parts))
    }

    /// The error for a child whose time is up. A relay waits less long than its parent, so the deepest one speaks first.
    pub fn overdue(&mut self, now: Time) -> Option<Report> {
        self.deadline.take_if(|deadline| *deadline <= now)?;
        let rank = self.silent.iter().filter_map(|link| self.children.get(link)).min()?;
        Some(Error::blaming(*rank, ErrorKind::Timeout, format!("rank {rank} stalled during start-up")).report())
    }

    /// Passes an answer on, and begins the next round if there is one.
    pub fn answer(&mut self, answer: Answer, now: Time) {
        self.stop_listening();
        let mut shares = BTreeMap::from_iter(self.children.keys().map(|&link| (link, Vec::new())));
        for (ranks, bytes) in answer.particular {
            let mut by_link = BTreeMap::<_, Vec<_>>::new();
            for rank in ranks {
                by_link.entry(self.routes.get(&rank)).or_default().push(rank);
            }
            for (link, ranks) in by_link {
                if let Some(share) = link.and_then(|link| shares.get_mut(link)) {
                    share.push((ranks, bytes.clone()));
                }
            }
        }
        for (link, particular) in shares {
            let share = Answer { common: answer.common.clone(), particular, next_round: answer.next_round };
            self.actions.push_back(Action::Send(link, Message::Answer(share)));
        }
        self.silent = self.children.keys().copied().collect();
        self.deadline = answer.next_round.map(|timeout| now + timeout + GRACE / (2 << self.depth.min(16)));
        self.has_ended = answer.next_round.is_none();
    }

    /// Tells all that have connected why the start-up fails.
    pub fn fail(&mut self, cause: &Report) {
        self.stop_listening();
        let links = self.children.keys().chain(&self.strangers);
        self.actions.extend(links.map(|&link| Action::Send(link, Message::Failed(cause.clone()))));
        self.deadline = None;
        self.has_ended = true;
    }

    fn stop_listening(&mut self) {
        if !std::mem::replace(&mut self.has_answered, true) {
            self.actions.push_back(Action::StopListening);
        }
    }
}

//! All ranks' unrolled steps, joined by links and trailing writes.

use std::ops::Range;

use super::FlawKind::{self, Length, LinkMisuse, Unmatched};
use super::{Flaw, Job, Site, memory, rules};
use crate::listing::chunk_list;
use crate::{Action, Collective, Form, Operand, Rank, Span, Step, Unrolled};

/// One repeat of one round.
pub(super) struct Turn<'a> {
    pub site: Site,
    unrolled: &'a Unrolled,
    turn: &'a crate::Turn,
    pub nodes: Range<usize>,
    /// The turn in another lane that this one waits for.
    pub after: Option<usize>,
}

/// One step in one turn.
struct Node {
    turn: usize,
    /// Where its [feeders](Graph::feeders) are listed.
    feeders: Range<usize>,
}

/// One end of one transfer.
struct End {
    /// The lane, the sender and the receiver.
    link: (usize, Rank, Rank),
    form: Form,
    node: usize,
    /// For a receive, the entry among the feeders that names the sender.
    slot: usize,
}

/// Turns and nodes are numbered in the order of ranks, lanes, rounds and steps.
pub(super) struct Graph<'a> {
    pub job: Job<'a>,
    pub turns: Vec<Turn<'a>>,
    /// The turns of each lane of each rank.
    pub tracks: Vec<Range<usize>>,
    pub transfers: u64,
    nodes: Vec<Node>,
    feeders: Vec<usize>,
}

impl<'a> Graph<'a> {
    pub fn build(job: Job<'a>, all: &'a [Unrolled]) -> Result<Self, Flaw> {
        let mut graph = Self { job, turns: vec![], tracks: vec![], transfers: 0, nodes: vec![], feeders: vec![] };
        let mut sends = Vec::new();
        let mut receives = Vec::new();
        for unrolled in all {
            let first_track = graph.tracks.len();
            for turns in unrolled.lanes() {
                let start = graph.tracks.last().map_or(0, |track| track.end);
                graph.tracks.push(start..start + turns.len());
            }
            for turn in unrolled.lanes().iter().flatten() {
                memory::check_turn(unrolled, turn)?;
                let site = Site::of_turn(unrolled, turn);
                let after = turn.after.map(|id| graph.tracks[first_track + id.lane].start + id.turn);
                let nodes = graph.nodes.len()..graph.nodes.len() + unrolled.actions(turn).len();
                graph.add(Turn { site, unrolled, turn, nodes, after }, &mut sends, &mut receives);
            }
        }
        graph.connect(sends, receives)?;
        Ok(graph)
    }

    fn add(&mut self, turn: Turn<'a>, sends: &mut Vec<End>, receives: &mut Vec<End>) {
        let Site { rank, lane, .. } = turn.site;
        for action in turn.unrolled.actions(turn.turn) {
            let node = self.nodes.len();
            let first = self.feeders.len();
            let link = |operand: Operand| Some((operand.peer()?, operand.form()));
            for (peer, form) in action.destinations().filter_map(link) {
                sends.push(End { link: (lane, rank, peer), form, node, slot: 0 });
            }
            for (peer, form) in action.sources().filter_map(link) {
                receives.push(End { link: (lane, peer, rank), form, node, slot: self.feeders.len() });
                self.feeders.push(usize::MAX);
            }
            self.feeders.extend(action.trails().map(|(reader, _)| turn.nodes.start + reader));
            self.nodes.push(Node { turn: self.turns.len(), feeders: first..self.feeders.len() });
        }
        self.turns.push(turn);
    }

    /// Pairs each link's sends with its receives, first with first.
    fn connect(&mut self, mut sends: Vec<End>, mut receives: Vec<End>) -> Result<(), Flaw> {
        let sending = |end: &End| format!("sends to rank {}", end.link.2);
        let receiving = |end: &End| format!("receives from rank {}", end.link.1);
        self.sort_ends(&mut sends, sending)?;
        self.sort_ends(&mut receives, receiving)?;
        // With both lists sorted by link, the first difference between them is an end too many on the lesser link.
        let surplus = |ends: &[End], others: &[End], at: usize| {
            ends.get(at).is_some_and(|end| others.get(at).is_none_or(|other| end.link < other.link))
        };
        for at in 0..sends.len().max(receives.len()) {
            if surplus(&sends, &receives, at) {
                let cause = format!("{}, which has no receive left for it", sending(&sends[at]));
                return Err(Unmatched.at(self.site(sends[at].node), cause));
            }
            if surplus(&receives, &sends, at) {
                let cause = format!("{}, which has no send left for it", receiving(&receives[at]));
                return Err(Unmatched.at(self.site(receives[at].node), cause));
            }
        }
        for (send, receive) in sends.iter().zip(&receives) {
            self.check_transfer(send, receive)?;
            self.feeders[receive.slot] = send.node;
        }
        self.transfers = sends.len() as u64;
        Ok(())
    }

    /// Groups ends by link, keeping each link's in the order of its FIFO, and checks that no turn uses a link twice.
    fn sort_ends(&self, ends: &mut [End], action: impl Fn(&End) -> String) -> Result<(), Flaw> {
        ends.sort_unstable_by_key(|end| (end.link, end.node));
        let key = |end: &End| (end.link, self.turn_of(end.node));
        match ends.windows(2).find(|pair| key(&pair[0]) == key(&pair[1])) {
            Some([_, again]) => {
                Err(LinkMisuse.at(self.site(again.node), format!("{} twice in a round", action(again))))
            }
            _ => Ok(()),
        }
    }

    fn check_transfer(&self, send: &End, receive: &End) -> Result<(), Flaw> {
        let sent = self.spans(send.node).0;
        let expected = self.spans(receive.node).0;
        let chunks = self.job.chunks();
        let agree = match self.job.collective.uniform() {
            Collective::Alltoall => rules::have_same_parts(sent, expected, chunks, self.job.parts()),
            _ => sent.iter(chunks).eq(expected.iter(chunks)),
        };
        let (kind, sent, expected) = if !agree {
            (Length, chunk_list(sent, chunks), chunk_list(expected, chunks))
        } else if send.form != receive.form {
            (FlawKind::Form, format!("{} data", send.form), format!("{} data", receive.form))
        } else if self.step(send.node).wire != self.step(receive.node).wire {
            let [sent, expected] = [send, receive].map(|end| format!("{} data", self.step(end.node).wire));
            (FlawKind::Form, sent, expected)
        } else {
            return Ok(());
        };
        Err(kind.at(self.site(receive.node), format!("expects {expected}, but {} sends {sent}", self.site(send.node))))
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn turn_of(&self, node: usize) -> usize {
        self.nodes[node].turn
    }

    pub fn track_of(&self, turn: usize) -> usize {
        let Site { rank, lane, .. } = self.turns[turn].site;
        rank as usize * self.job.lanes() + lane
    }

    pub fn site(&self, node: usize) -> Site {
        let turn = &self.turns[self.turn_of(node)];
        turn.site.at_step(node - turn.nodes.start)
    }

    fn action(&self, node: usize) -> Action<'a> {
        let turn = &self.turns[self.turn_of(node)];
        turn.unrolled.action(turn.turn, node - turn.nodes.start)
    }

    pub fn step(&self, node: usize) -> &'a Step {
        let turn = &self.turns[self.turn_of(node)];
        &turn.unrolled.steps(turn.turn)[node - turn.nodes.start]
    }

    /// The chunks that a node reads, and those that it writes.
    pub fn spans(&self, node: usize) -> (Span, Span) {
        let action = self.action(node);
        (action.read, action.written)
    }

    /// The nodes that must handle a slice before this one can: its senders, and then the readers that it trails.
    pub fn feeders(&self, node: usize) -> &[usize] {
        &self.feeders[self.nodes[node].feeders.clone()]
    }

    /// The nodes that send to this one, in the order of its sources.
    pub fn senders(&self, node: usize) -> &[usize] {
        let links = self.step(node).sources.iter().filter_map(|source| source.peer()).count();
        &self.feeders(node)[..links]
    }
}

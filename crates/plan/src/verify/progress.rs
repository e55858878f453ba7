//! Shows that the schedules finish with zero buffering, by finding an order in which they do.
//!
//! Steps joined by links or trailing writes form a *gang*. A link holds one slice and a message may have many, so a
//! gang can finish only while all its steps are in their current turns. If their slices wait in no circle, it then
//! does finish. A gang that can move stays able to until it has, so if one order finishes, all do.

use super::Flaw;
use super::FlawKind::{Cycle, Deadlock};
use super::graph::Graph;

/// Something that happens in the first segment.
#[derive(Clone, Copy)]
pub(super) enum Event {
    /// A turn starts.
    Enter(usize),
    /// A node does all its work.
    Run(usize),
}

/// An order for the events of one segment, in which each node follows its feeders and each turn what it waits for.
pub(super) fn order(graph: &Graph) -> Result<Vec<Event>, Flaw> {
    let gangs = Gangs::find(graph)?;
    // One lane never overlaps segments. With more, one segment beyond those in flight meets every kind of wait.
    let in_flight = graph.job.schedules[0].segments_in_flight();
    let segments = if in_flight > 1 { in_flight + 1 } else { 1 };
    let mut run = Run {
        graph,
        gangs: &gangs,
        segments,
        in_flight,
        cursors: graph.tracks.iter().map(|track| Cursor::new(track.start, track.is_empty(), segments)).collect(),
        arrived: vec![0; graph.node_count()],
        ready: Vec::new(),
        events: Vec::new(),
    };
    for rank in 0..graph.job.schedules.len() {
        run.advance(rank);
    }
    while let Some(gang) = run.ready.pop() {
        run.finish(gang);
    }
    run.find_deadlock().map_or(Ok(run.events), Err)
}

struct Gangs {
    /// For each node, the member that stands for its gang.
    leader: Vec<usize>,
    /// For each leader, its gang in an order that puts feeders first.
    members: Vec<Vec<usize>>,
}

impl Gangs {
    fn find(graph: &Graph) -> Result<Self, Flaw> {
        fn lead(leader: &mut [usize], mut node: usize) -> usize {
            while leader[node] != node {
                leader[node] = leader[leader[node]];
                node = leader[node];
            }
            node
        }
        let mut leader: Vec<usize> = (0..graph.node_count()).collect();
        for node in 0..graph.node_count() {
            for &feeder in graph.feeders(node) {
                let theirs = lead(&mut leader, feeder);
                let ours = lead(&mut leader, node);
                leader[ours.max(theirs)] = ours.min(theirs);
            }
        }
        let mut members = vec![Vec::new(); graph.node_count()];
        for node in feeders_first(graph)? {
            leader[node] = lead(&mut leader, node);
            members[leader[node]].push(node);
        }
        Ok(Self { leader, members })
    }
}

/// Sorts all nodes by a depth-first search, on a stack of its own because a chain is as deep as it has ranks.
fn feeders_first(graph: &Graph) -> Result<Vec<usize>, Flaw> {
    let mut seen = vec![false; graph.node_count()];
    let mut sorted = vec![false; graph.node_count()];
    let mut order = Vec::with_capacity(graph.node_count());
    let mut path = Vec::new();
    for start in 0..graph.node_count() {
        if !std::mem::replace(&mut seen[start], true) {
            path.push((start, graph.feeders(start).iter()));
        }
        while let Some((node, feeders)) = path.last_mut() {
            match feeders.find(|&&feeder| !sorted[feeder]) {
                Some(&feeder) if seen[feeder] => {
                    let cause = format!("needs each slice from {}, which needs it from here first", graph.site(feeder));
                    return Err(Cycle.at(graph.site(*node), cause));
                }
                Some(&feeder) => {
                    seen[feeder] = true;
                    path.push((feeder, graph.feeders(feeder).iter()));
                }
                None => {
                    sorted[*node] = true;
                    order.push(*node);
                    path.pop();
                }
            }
        }
    }
    Ok(order)
}

/// How far one lane of one rank has come.
#[derive(Clone, Copy)]
struct Cursor {
    segment: usize,
    turn: usize,
    /// The steps of that turn that have yet to finish, once it has been entered.
    unfinished: Option<usize>,
}

impl Cursor {
    fn new(turn: usize, idle: bool, segments: usize) -> Self {
        Self { segment: if idle { segments } else { 0 }, turn, unfinished: None }
    }
}

struct Run<'a> {
    graph: &'a Graph<'a>,
    gangs: &'a Gangs,
    segments: usize,
    in_flight: usize,
    /// One for each track.
    cursors: Vec<Cursor>,
    /// For each leader, how many of its gang are in their current turns.
    arrived: Vec<usize>,
    /// Leaders whose gangs are all there.
    ready: Vec<usize>,
    events: Vec<Event>,
}

impl Run<'_> {
    /// Moves a rank's lanes on until each is busy, waiting or done.
    fn advance(&mut self, rank: usize) {
        let lanes = self.graph.job.lanes();
        let tracks = rank * lanes..(rank + 1) * lanes;
        while let Some(slowest) = self.cursors[tracks.clone()].iter().map(|cursor| cursor.segment).min()
            && tracks.clone().any(|track| self.try_move(track, slowest))
        {}
    }

    /// Leaves a finished turn or enters the next, if the lane can. `slowest` is the segment of the rank's slowest lane.
    fn try_move(&mut self, track: usize, slowest: usize) -> bool {
        let graph = self.graph;
        let Cursor { segment, turn, unfinished } = self.cursors[track];
        if unfinished == Some(0) {
            let turns = &graph.tracks[track];
            let (segment, turn) = if turn + 1 < turns.end { (segment, turn + 1) } else { (segment + 1, turns.start) };
            self.cursors[track] = Cursor { segment, turn, unfinished: None };
            return true;
        }
        if unfinished.is_some() || segment >= self.segments.min(slowest + self.in_flight) {
            return false;
        }
        if let Some(awaited) = graph.turns[turn].after {
            let other = self.cursors[graph.track_of(awaited)];
            if (other.segment, other.turn) <= (segment, awaited) {
                return false;
            }
        }
        self.cursors[track].unfinished = Some(graph.turns[turn].nodes.len());
        self.events.extend((segment == 0).then_some(Event::Enter(turn)));
        for node in graph.turns[turn].nodes.clone() {
            let leader = self.gangs.leader[node];
            self.arrived[leader] += 1;
            if self.arrived[leader] == self.gangs.members[leader].len() {
                self.ready.push(leader);
            }
        }
        true
    }

    fn finish(&mut self, leader: usize) {
        self.arrived[leader] = 0;
        let graph = self.graph;
        let members = &self.gangs.members[leader];
        if self.cursors[graph.track_of(graph.turn_of(leader))].segment == 0 {
            self.events.extend(members.iter().map(|&node| Event::Run(node)));
        }
        for &node in members {
            let cursor = &mut self.cursors[graph.track_of(graph.turn_of(node))];
            cursor.unfinished = cursor.unfinished.map(|steps| steps - 1);
            if cursor.unfinished == Some(0) {
                self.advance(graph.site(node).rank as usize);
            }
        }
    }

    /// If anything is left to do, names a transfer that one end has reached and the other cannot.
    fn find_deadlock(&self) -> Option<Flaw> {
        let graph = self.graph;
        let stuck = self.cursors.iter().find(|cursor| cursor.segment < self.segments)?;
        let present = |node| {
            let cursor = self.cursors[graph.track_of(graph.turn_of(node))];
            cursor.unfinished.is_some() && cursor.turn == graph.turn_of(node)
        };
        let waiting = (0..graph.node_count()).filter(|&node| self.arrived[self.gangs.leader[node]] > 0);
        let mut transfers = waiting.flat_map(|node| graph.senders(node).iter().map(move |&sender| (sender, node)));
        let (node, cause) = match transfers.find(|&(sender, receiver)| present(sender) != present(receiver)) {
            Some((sender, receiver)) if present(sender) => (sender, format!("sends to {}", graph.site(receiver))),
            Some((sender, receiver)) => (receiver, format!("receives from {}", graph.site(sender))),
            None => return Some(Deadlock.at(graph.turns[stuck.turn].site, "never starts".into())),
        };
        Some(Deadlock.at(graph.site(node), format!("{cause}, which is never reached unless links buffer")))
    }
}

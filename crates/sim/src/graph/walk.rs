//! Follows which streams may start, as others finish.

use super::{Graph, NONE};

/// The progress of a graph that runs once for each segment. A lane starts a segment when it has ended the one before.
pub(crate) struct Walk<'a> {
    graph: &'a Graph,
    segments: u32,
    /// By segment and round: the rounds that it still waits for and, once it has begun, its steps that are not done.
    rounds: Vec<u32>,
    /// By segment and stream: its steps whose rounds have not begun.
    streams: Vec<u32>,
    /// The streams that may start, with their segments.
    pub ready: Vec<(u32, u32)>,
    /// Rounds that have ended, but whose followers do not know yet.
    ended: Vec<(u32, u32)>,
}

impl<'a> Walk<'a> {
    pub fn new(graph: &'a Graph, segments: u32) -> Self {
        let waits = |segment: u32| {
            let rounds = graph.rounds.iter();
            rounds
                .map(move |round| u32::from(round.waits[0] != NONE || segment > 0) + u32::from(round.waits[1] != NONE))
        };
        let steps = |_| (0..graph.joined.len()).map(|stream| graph.joined.of(stream).len() as u32);
        let rounds = (0..segments).flat_map(waits).collect();
        let streams = (0..segments).flat_map(steps).collect();
        Self { graph, segments, rounds, streams, ready: Vec::new(), ended: Vec::new() }
    }

    /// `begun` hears of each round that begins.
    pub fn start(&mut self, begun: &mut impl FnMut(u32)) {
        for (round, _) in (0..).zip(&self.graph.rounds).filter(|(_, round)| round.waits == [NONE; 2]) {
            self.begin(round, 0, begun);
        }
        self.settle(begun);
    }

    pub fn finish(&mut self, stream: u32, segment: u32, begun: &mut impl FnMut(u32)) {
        for &round in self.graph.joined.of(stream) {
            if self.count_down(round, segment) {
                self.ended.push((round, segment));
            }
        }
        self.settle(begun);
    }

    fn count_down(&mut self, round: u32, segment: u32) -> bool {
        let left = &mut self.rounds[segment as usize * self.graph.rounds.len() + round as usize];
        *left -= 1;
        *left == 0
    }

    fn settle(&mut self, begun: &mut impl FnMut(u32)) {
        let graph = self.graph;
        while let Some((round, segment)) = self.ended.pop() {
            let again = Some((graph.rounds[round as usize].lane_start, segment + 1));
            let again = again.filter(|&(first, next)| first != NONE && next < self.segments);
            for (follower, segment) in graph.followers.of(round).iter().map(|&it| (it, segment)).chain(again) {
                if self.count_down(follower, segment) {
                    self.begin(follower, segment, begun);
                }
            }
        }
    }

    fn begin(&mut self, round: u32, segment: u32, begun: &mut impl FnMut(u32)) {
        begun(round);
        let steps = self.graph.rounds[round as usize].steps.clone();
        self.rounds[segment as usize * self.graph.rounds.len() + round as usize] = steps.len() as u32;
        if steps.is_empty() {
            self.ended.push((round, segment));
        }
        for stream in steps.map(|step| self.graph.stream_of[step as usize]) {
            let absent = &mut self.streams[(segment * self.graph.streams.len() + stream) as usize];
            *absent -= 1;
            if *absent == 0 {
                self.ready.push((stream, segment));
            }
        }
    }
}

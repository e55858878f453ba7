//! Unrolls schedules, one member at a time, and matches each send with its receive.

use rustc_hash::FxHashMap;
use tutti_plan::Operand::{Peer, Switch};
use tutti_plan::{Form, Schedule, Step};

use super::fold::total_turns;
use super::{FABRIC_SWITCH, Fold, Graph, Lists, Message, NONE, NVSWITCH, Round, Walk};
use crate::error::ensure;
use crate::schedules::{HostMap, Pattern, is_fabric_switch};
use crate::{Operation, Result};

/// Switches' steps are numbered from here until all members' are known, so that those of a round stay neighbours.
const SWITCH_STEPS: u32 = 1 << 31;

/// What a graph is made from.
pub(crate) struct Source<'a> {
    pub pattern: &'a Pattern,
    pub operation: Operation,
    pub host_map: &'a HostMap,
    /// Bytes of a running result for each byte of element.
    pub widening: u32,
    /// What compression leaves of a message between hosts: of elements, and of running results.
    pub wire_shares: [f32; 2],
}

impl Source<'_> {
    pub(super) fn schedule(&self, member: u32) -> Schedule {
        self.pattern.schedule(self.operation, self.host_map, member)
    }
}

struct Builder<'a> {
    source: &'a Source<'a>,
    graph: Graph,
    /// The lane, sender and step of each receive.
    receives: Vec<(u8, u32, u32)>,
    /// The step of each switch link, and the messages that leave switches.
    switches: FxHashMap<(u8, u32), u32>,
    from_switches: Vec<Message>,
    /// The messages that the current round has posted.
    queued: f32,
}

impl Graph {
    /// The most messages, which take about a gigabyte.
    pub const LIMIT: u64 = 10_000_000;

    pub fn new(source: &Source, fold: Fold) -> Result<Self> {
        let graph = Self::default();
        let switches = FxHashMap::default();
        let mut builder =
            Builder { source, graph, receives: Vec::new(), switches, from_switches: Vec::new(), queued: 0.0 };
        // Where each member's sends and receives start.
        let mut starts = vec![[0; 2]];
        for member in 0..source.host_map.ranks() {
            builder.member(member, fold);
            let [sends, receives] = starts[member as usize];
            let messages = &mut builder.graph.messages;
            messages[sends..].sort_by_key(|message| (message.lane, message.ends[1]));
            builder.receives[receives..].sort_by_key(|&(lane, from, _)| (lane, from));
            starts.push([messages.len(), builder.receives.len()]);
            ensure!(messages.len() as u64 <= Self::LIMIT, "the schedules have over {} messages", Self::LIMIT);
        }
        let Builder { mut graph, receives, switches, from_switches, .. } = builder;
        for (to, bounds) in (0..).zip(starts.windows(2)) {
            // Links are FIFOs, so the nth send meets the nth receive.
            for link in receives[bounds[0][1]..bounds[1][1]].chunk_by(|one, other| (one.0, one.1) == (other.0, other.1))
            {
                let lane = link[0].0;
                let from = link[0].1 as usize;
                let sends = &mut graph.messages[starts[from][0]..starts[from + 1][0]];
                let first = sends.partition_point(|message| (message.lane, message.ends[1]) < (lane, to));
                let same =
                    sends[first..].iter_mut().take_while(|message| (message.lane, message.ends[1]) == (lane, to));
                same.zip(link).for_each(|(message, &(_, _, step))| message.steps[1] = step);
            }
        }
        let is_matched = graph.messages.iter().all(|message| message.steps[1] != NONE);
        ensure!(is_matched, "the turns of these schedules cannot be merged");
        graph.messages.extend(from_switches);
        let steps = graph.round_of.len();
        graph.round_of.resize(steps + switches.len(), NONE);
        for step in graph.messages.iter_mut().flat_map(|message| &mut message.steps) {
            *step = step.checked_sub(SWITCH_STEPS).map_or(*step, |switch| steps as u32 + switch);
        }
        graph.find_streams();
        graph.find_levels()?;
        Ok(graph)
    }

    fn find_streams(&mut self) {
        let steps = self.round_of.len();
        let numbered = || (0..).zip(&self.messages);
        let mut sets = crate::sets::Sets::new(steps);
        self.messages.iter().for_each(|message| sets.join(message.steps));
        let (stream_of, streams) = sets.numbers();

        let sent = Lists::new(steps, numbered().map(|(number, message)| (message.steps[0], number)));
        let mut missing = vec![0_u32; steps];
        self.messages.iter().for_each(|message| missing[message.steps[1] as usize] += 1);
        let mut order: Vec<_> =
            numbered().filter(|(_, it)| missing[it.steps[0] as usize] == 0).map(|it| it.0).collect();
        let mut next = 0;
        while let Some(&message) = order.get(next) {
            let step = self.messages[message as usize].steps[1];
            missing[step as usize] -= 1;
            if missing[step as usize] == 0 {
                order.extend(sent.of(step));
            }
            next += 1;
        }
        let stream = |message: u32| stream_of[self.messages[message as usize].steps[0] as usize];
        self.streams = Lists::new(streams, order.iter().map(|&message| (stream(message), message)));
        let rounds = stream_of.iter().copied().zip(self.round_of.iter().copied());
        self.joined = Lists::new(streams, rounds.filter(|&(_, round)| round != NONE));
        self.stream_of = stream_of;
    }

    fn find_levels(&mut self) -> Result<()> {
        let waits = (0..).zip(&self.rounds).flat_map(|(round, it)| it.waits.map(|awaited| (awaited, round)));
        self.followers = Lists::new(self.rounds.len(), waits.filter(|&(awaited, _)| awaited != NONE));
        let mut walk = Walk::new(self, 1);
        let mut levels = Vec::new();
        let mut begun = Vec::new();
        let mut level = 0;
        walk.start(&mut |round| begun.push((round, 0)));
        while !walk.ready.is_empty() {
            for (stream, segment) in std::mem::take(&mut walk.ready) {
                levels.push((level, stream));
                walk.finish(stream, segment, &mut |round| begun.push((round, level + 1)));
            }
            level += 1;
        }
        let is_whole = levels.len() == self.streams.len() as usize && self.streams.items.len() == self.messages.len();
        ensure!(is_whole, "the schedules do not complete without buffering");
        self.levels = Lists::new(level as usize, levels.iter().copied());
        self.begun = begun;
        Ok(())
    }
}

impl Builder<'_> {
    fn member(&mut self, member: u32, fold: Fold) {
        let schedule = self.source.schedule(member);
        let is_at_once = *self.source.pattern == Pattern::Messages;
        // The last turn of each of the schedule's rounds, and the first turns that wait for another lane.
        let mut lasts = Vec::with_capacity(schedule.lanes.len());
        let mut waiting = Vec::new();
        for (lane, rounds) in (0..).zip(&schedule.lanes) {
            let lane_start = self.graph.rounds.len();
            let total = total_turns(rounds);
            let mut first = 0;
            let mut ends = Vec::with_capacity(rounds.len());
            for round in rounds {
                waiting.extend(round.after.map(|after| (self.graph.rounds.len(), after)));
                let (turns, weight) = fold.turns(round, first, total);
                let open = |builder: &mut Self| {
                    if !is_at_once || builder.graph.rounds.len() == lane_start {
                        builder.open_round(lane_start);
                    }
                };
                if turns.len() == 0 {
                    open(self);
                }
                for turn in turns {
                    open(self);
                    for step in &round.steps {
                        let share = step.span.len as f32 / schedule.chunks as f32 * weight;
                        let turns = if is_at_once { 1.0 } else { weight };
                        let like = Message { ends: [member; 2], share, turns, lane, ..Message::default() };
                        self.step(step, turn, like, weight / turns);
                    }
                }
                first += round.repeat;
                ends.push(self.graph.rounds.len() as u32 - 1);
            }
            ends.last().into_iter().for_each(|&last| self.graph.rounds[last as usize].lane_start = lane_start as u32);
            lasts.push(ends);
        }
        waiting
            .into_iter()
            .for_each(|(round, after)| self.graph.rounds[round].waits[1] = lasts[after.lane][after.round]);
    }

    fn open_round(&mut self, lane_start: usize) {
        let number = self.graph.rounds.len();
        let step = self.graph.round_of.len() as u32;
        let before = if number == lane_start { NONE } else { number as u32 - 1 };
        self.graph.rounds.push(Round { steps: step..step, waits: [before, NONE], lane_start: NONE });
        self.queued = 0.0;
    }

    /// Adds a step, if it has links. Each of its sends counts as `posts` messages.
    fn step(&mut self, step: &Step, turn: u32, like: Message, posts: f32) {
        let is_link = |operand: &tutti_plan::Operand| matches!(operand, Peer(..) | Switch(..));
        let inputs = step.sources.iter().filter(|it| is_link(it)).count().min(u8::MAX.into()) as u8;
        if inputs == 0 && !step.destinations.iter().any(is_link) {
            return;
        }
        let own = self.graph.round_of.len() as u32;
        let round = self.graph.rounds.len() - 1;
        self.graph.round_of.push(round as u32);
        let member = like.ends[0];
        let ranks = self.source.host_map.ranks();
        for &source in &step.sources {
            match source {
                Peer(peer, _) => self.receives.push((like.lane, step.peer(peer, turn, ranks), own)),
                Switch(link, _) => {
                    let (end, theirs) = self.switch(like.lane, link);
                    self.from_switches.push(Message { ends: [end, member], steps: [theirs, own], ..like });
                }
                _ => {}
            }
        }
        for &destination in &step.destinations {
            let (end, theirs) = match destination {
                Peer(peer, _) => (step.peer(peer, turn, ranks), NONE),
                Switch(link, _) => self.switch(like.lane, link),
                _ => continue,
            };
            let is_wide = destination.form() == Form::Partial;
            let mut share = like.share * if is_wide { self.source.widening as f32 } else { 1.0 };
            if end < ranks && self.source.host_map.host(end) != self.source.host_map.host(member) {
                share *= self.source.wire_shares[usize::from(is_wide)];
            }
            let queued = self.queued;
            self.graph.messages.push(Message {
                ends: [member, end],
                steps: [own, theirs],
                share,
                queued,
                inputs,
                ..like
            });
            self.queued += posts;
        }
        self.graph.rounds[round].steps.end = own + 1;
    }

    /// A switch link's end and step. Every schedule sends one message on each.
    fn switch(&mut self, lane: u8, link: u32) -> (u32, u32) {
        let next = SWITCH_STEPS + self.switches.len() as u32;
        let step = *self.switches.entry((lane, link)).or_insert(next);
        (if is_fabric_switch(link) { FABRIC_SWITCH } else { NVSWITCH }, step)
    }
}

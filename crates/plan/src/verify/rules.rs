//! The rules that one rank's schedule, or one step of it, can break by itself.

use super::FlawKind::{self, Length, LinkMisuse, Malformed, OutOfBounds};
use super::{Flaw, Site};
use crate::Operand::{Input, Output, Peer, Scratch, Switch};
use crate::{Collective, Form, MAX_LANES, Operand, Round, Schedule, Span, Step, Task};

/// A flaw that has yet to be given its site.
pub(super) type Breach = (FlawKind, String);

/// Checks a schedule, comparing its dimensions with rank 0's. Returns how many scratch buffers it touches.
pub(super) fn check(task: &Task, schedule: &Schedule, first: &Schedule) -> Result<u8, Flaw> {
    dimensions(task, schedule, first).map_err(|cause| Malformed.anywhere(format!("rank {} {cause}", task.rank)))?;
    let buffers = schedule.scratch.into();
    let mut rules = Rules { task, schedule, scratch_forms: vec![None; buffers], extents: vec![(u32::MAX, 0); buffers] };
    for (lane, rounds) in schedule.lanes.iter().enumerate() {
        for (index, round) in rounds.iter().enumerate() {
            let site = Site::of_round(task.rank, lane, index);
            rules.round(lane, round).map_err(|cause| Malformed.at(site, cause))?;
            for (index, step) in round.steps.iter().enumerate() {
                let site = site.at_step(index);
                rules.step(step).map_err(|(kind, cause)| kind.at(site, cause))?;
                for turn in 0..round.repeat {
                    rules.turn(step, turn).map_err(|(kind, cause)| kind.at(Site { turn, ..site }, cause))?;
                }
            }
        }
    }
    Ok(rules.scratch_forms.iter().flatten().count() as u8)
}

fn dimensions(task: &Task, schedule: &Schedule, first: &Schedule) -> Result<(), String> {
    let sizes = |of: &Schedule| [of.chunks as usize, of.scratch.into(), of.scratch_chunks as usize, of.lanes.len()];
    let names = ["chunks", "scratch buffers", "chunks in a scratch buffer", "lanes"];
    for ((own, theirs), name) in sizes(schedule).into_iter().zip(sizes(first)).zip(names) {
        if own != theirs {
            return Err(format!("and rank 0 disagree on the number of {name}: {own} and {theirs}"));
        }
    }
    let is_permutation = |order: &[u32]| {
        let mut sorted = order.to_vec();
        sorted.sort_unstable();
        task.collective.has_blocks() && sorted.into_iter().eq(0..task.ranks)
    };
    let may_have_parts = schedule.chunks.is_multiple_of(task.ranks)
        && schedule.order.is_none()
        && task.collective != Collective::Alltoallv;
    if schedule.chunks == 0 || schedule.scratch_chunks == 0 {
        Err("has no chunks".into())
    } else if schedule.order != first.order {
        Err("and rank 0 disagree on the order of the blocks".into())
    } else if task.rank == 0 && !schedule.order.as_deref().is_none_or(is_permutation) {
        Err("has an order that does not name each rank's block once".into())
    } else if task.collective.has_blocks() && schedule.chunks != task.ranks && !may_have_parts {
        Err(format!("must have a chunk for each of the {} ranks, not {}", task.ranks, schedule.chunks))
    } else if schedule.lanes.len() > MAX_LANES {
        Err(format!("has {} lanes, and {MAX_LANES} is the most", schedule.lanes.len()))
    } else {
        Ok(())
    }
}

struct Rules<'a> {
    task: &'a Task,
    schedule: &'a Schedule,
    /// The form in which each scratch buffer was first seen.
    scratch_forms: Vec<Option<Form>>,
    /// The lowest and the highest chunk seen in each.
    extents: Vec<(u32, u32)>,
}

impl Rules<'_> {
    fn round(&self, lane: usize, round: &Round) -> Result<(), String> {
        match round.after {
            _ if round.repeat == 0 => Err("runs zero times".into()),
            Some(after) if after.lane == lane => Err("waits for a round of its own lane".into()),
            Some(after) if self.schedule.lanes.get(after.lane).is_none_or(|rounds| after.round >= rounds.len()) => {
                Err(format!("waits for round {} of lane {}, which does not exist", after.round, after.lane))
            }
            _ => Ok(()),
        }
    }

    /// The rules that hold or fail alike on every repeat.
    fn step(&mut self, step: &Step) -> Result<(), Breach> {
        for span in [step.span].into_iter().chain(step.onto) {
            self.span(span).map_err(|cause| (Malformed, cause))?;
        }
        for &operand in step.sources.iter().chain(&step.destinations) {
            self.operand(operand)?;
        }
        if step.span.len > 0 && (step.sources.is_empty() || step.destinations.is_empty()) {
            return Err((Malformed, "has chunks, so it needs both a source and a destination".into()));
        }
        if step.span.len > 0 && step.sources.len() > 1 && !self.task.collective.reduces() {
            return Err((Malformed, format!("folds, but {} has no operation", self.task.collective)));
        }
        if step.destinations.contains(&Input) {
            return Err((OutOfBounds, "writes the input".into()));
        }
        self.lengths(step).map_err(|cause| (Length, cause))?;
        forms(self.task.collective, step).map_err(|cause| (FlawKind::Form, cause))
    }

    fn span(&self, span: Span) -> Result<(), String> {
        let chunks = self.schedule.chunks;
        if span.run == 0 {
            return Err("has a span whose runs are empty".into());
        }
        let size = span.window.len(chunks);
        if span.start >= size || span.len > size {
            return Err(format!("has a span of {} from chunk {}, in a buffer of {size}", span.len, span.start));
        }
        // Only where all chunks have one length can scratch hold more of them than the input.
        let limit = if self.task.collective == Collective::Alltoall {
            chunks.max(self.schedule.scratch_chunks)
        } else {
            chunks
        };
        if span.window.base.checked_add(size).is_none_or(|end| end > limit) {
            return Err(format!("has a window of {size} from chunk {}, in a buffer of {limit}", span.window.base));
        }
        let mut numbers: Vec<u32> = span.iter(chunks).collect();
        numbers.sort_unstable();
        match numbers.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(format!("lists chunk {} twice", pair[0])),
            None => Ok(()),
        }
    }

    fn operand(&mut self, operand: Operand) -> Result<(), Breach> {
        match operand {
            Peer(peer, _) if peer >= self.task.ranks => {
                Err((Malformed, format!("links to rank {peer}, which does not exist")))
            }
            Scratch(buffer, form) => match self.scratch_forms.get_mut(usize::from(buffer)) {
                None => Err((Malformed, format!("uses scratch {buffer}, which the schedule does not declare"))),
                Some(Some(known)) if *known != form => {
                    Err((FlawKind::Form, format!("uses scratch {buffer} as {form}, but it is {known} elsewhere")))
                }
                Some(known) => {
                    *known = Some(form);
                    Ok(())
                }
            },
            _ => Ok(()),
        }
    }

    fn lengths(&self, step: &Step) -> Result<(), String> {
        let collective = self.task.collective;
        let direct =
            matches!((&*step.sources, &*step.destinations), ([Input], [Peer(..) | Output]) | ([Peer(..)], [Output]));
        match step.onto {
            Some(_) if collective != Collective::Alltoall => {
                Err(format!("renumbers chunks, whose lengths may differ in {collective}"))
            }
            Some(onto) if onto.len != step.span.len => {
                Err(format!("reads a span of {} and writes one of {}", step.span.len, onto.len))
            }
            _ if collective == Collective::Alltoallv && !(direct && step.span.len == 1) => {
                Err("must move one chunk straight from an input to an output, as only they know its length".into())
            }
            _ => Ok(()),
        }
    }

    /// The rules that a step may break in only some of its repeats.
    fn turn(&mut self, step: &Step, turn: u32) -> Result<(), Breach> {
        let Task { rank, ranks, .. } = *self.task;
        let chunks = self.schedule.chunks;
        let mut peers = step.sources.iter().chain(&step.destinations).filter_map(|operand| operand.peer());
        if peers.any(|peer| step.peer(peer, turn, ranks) == rank) {
            return Err((LinkMisuse, "links to its own rank".into()));
        }
        let (read, written) = step.spans(turn, chunks);
        let parts = self.task.parts(chunks);
        if !have_same_parts(read, written, chunks, parts) {
            return Err((Length, "moves a chunk to another part of a block, whose length may differ".into()));
        }
        for (operands, span) in [(&step.sources, read), (&step.destinations, written)] {
            for (buffer, holding) in [(Input, self.task.input()), (Output, self.task.output())] {
                if operands.contains(&buffer)
                    && let Some(chunk) = span
                        .iter(chunks)
                        .find(|&chunk| chunk >= chunks || !holding.has(self.schedule.block(chunk) / parts, rank))
                {
                    return Err((
                        OutOfBounds,
                        format!("touches chunk {chunk}, which this rank's {buffer} does not hold"),
                    ));
                }
            }
            for operand in operands {
                let Scratch(buffer, _) = *operand else { continue };
                let extent = &mut self.extents[usize::from(buffer)];
                let scratch_chunks = self.schedule.scratch_chunks;
                *extent = span.iter(chunks).fold(*extent, |(low, high), chunk| (low.min(chunk), high.max(chunk)));
                if let (low, high) = *extent
                    && high.checked_sub(low).is_some_and(|apart| apart >= scratch_chunks)
                {
                    let cause = format!(
                        "keeps chunks {low} and {high} in scratch {buffer}, which has room for {scratch_chunks}"
                    );
                    return Err((OutOfBounds, cause));
                }
            }
        }
        Ok(())
    }
}

/// Whether two spans of an alltoall are equally long in every call.
pub(super) fn have_same_parts(one: Span, other: Span, chunks: u32, parts: u32) -> bool {
    let parts_of = |span: Span| span.iter(chunks).map(move |chunk| chunk % parts);
    one.len == other.len && (parts == 1 || parts_of(one).eq(parts_of(other)))
}

pub(super) fn forms(collective: Collective, step: &Step) -> Result<(), String> {
    let mut links = step.destinations.iter().filter(|destination| matches!(destination, Peer(..) | Switch(..)));
    if let Some(first) = links.next()
        && let Some(other) = links.find(|link| link.form() != first.form())
    {
        return Err(format!("sends to both {first} and {other}, but its result is written once for all links"));
    }
    let relayed = step.sources.iter().filter(|_| step.relays_blocks());
    let mut quantised = relayed.chain(&step.destinations).filter(|_| step.sends_int8());
    if let Some(first) = quantised.next()
        && let Some(other) = quantised.find(|operand| operand.form() != first.form())
    {
        return Err(format!("has the same int8 blocks for {first} and {other}, whose forms differ"));
    }
    if !collective.reduces() || step.span.len == 0 {
        return Ok(());
    }
    if matches!(collective, Collective::Scan | Collective::ExclusiveScan)
        && let Some(link) = step.destinations.iter().find(|link| matches!(link, Peer(_, Form::Final)))
    {
        return Err(format!("sends to {link}, but in a scan each rank finishes its own result, to divide an average"));
    }
    let result = match &*step.sources {
        [only] => only.form(),
        sources => match sources.iter().find(|source| source.form() == Form::Final) {
            Some(rounded) => return Err(format!("folds {rounded}, which has already been rounded")),
            None => Form::Partial,
        },
    };
    let earliest = if result == Form::Rounded { Form::Partial } else { result };
    match step.destinations.iter().find(|destination| destination.form() < earliest) {
        Some(destination) => Err(format!("writes a {result} result to {destination}")),
        None => Ok(()),
    }
}

//! Turns collectives into work items, and remembers them.

use std::collections::HashMap;
use std::sync::Mutex;

use tutti_plan::gpu::{Choice, Chooser, Protocol, Terms};
use tutti_plan::{Collective, Holding, Query, Rank, Strategy, Task};
use tutti_runtime::{Call, Error, ErrorKind, Result, Settings, Signature, depends_on_order};
use tutti_settings::Level;

use crate::call::{GRAIN, Limits, wide_size};
use crate::choice::chooser;
use crate::fifo::Arena;
use crate::layout::{self, Address, FINGERPRINT_SHIFT, Item, MAX_OPERANDS, MAX_STRANDS, NAME_BITS};
use crate::links::Links;
use crate::lower::{Variant, lower};
use crate::program::Step;
use crate::unpoisoned;

const MAX_PLANS: usize = 4096;
/// Names below this are given out again, long after their plans were forgotten. Those of graphs come above it.
const PASSING_NAMES: usize = 1 << 16;

/// A work item without its buffers.
#[derive(Clone, Copy)]
pub struct Plan {
    pub item: Item,
    /// How often other ranks can hold it up.
    pub waits: usize,
    is_lasting: bool,
}

#[derive(Clone, Copy)]
struct Program {
    address: Address,
    words: u32,
    strands: u32,
    chunks: usize,
    cells: usize,
    in_flight: usize,
    links: usize,
}

/// The signatures that the kernel's records stand for.
#[derive(Default)]
pub struct Names {
    given: usize,
    signatures: HashMap<u32, Signature>,
    lasting: usize,
}

impl Names {
    fn give(&mut self, signature: Signature, is_lasting: bool) -> u32 {
        let (count, first, most) = match is_lasting {
            true => (&mut self.lasting, PASSING_NAMES, (1 << NAME_BITS) - PASSING_NAMES),
            false => (&mut self.given, 0, PASSING_NAMES),
        };
        let name = (first + *count % most) as u32;
        *count += 1;
        self.signatures.insert(name, signature);
        name
    }

    /// A record's number and signature.
    pub fn read(&self, record: u64) -> Option<(u64, Signature)> {
        let signature = self.signatures.get(&((record % (1 << NAME_BITS)) as u32))?;
        Some((record >> NAME_BITS, *signature)).filter(|&(sequence, _)| sequence > 0)
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub name: &'static str,
    pub start: *const u8,
    pub bytes: usize,
    /// Where this rank's block would be in it.
    own: Address,
}

/// What making a plan takes.
pub struct Planner<'a> {
    pub rank: Rank,
    pub terms: &'a Terms,
    pub settings: &'a Settings,
    pub links: &'a Links,
    pub names: &'a Mutex<Names>,
}

#[derive(Default)]
pub struct Plans {
    /// By the signature's hash and its count, which together give the signature, and by whether the call is in place.
    plans: HashMap<(u64, usize, bool), Plan>,
    programs: HashMap<(String, Collective, Rank, bool, bool), Program>,
}

impl Planner<'_> {
    pub fn task(&self, call: &Call) -> Task {
        let (ranks, rank) = (self.terms.layout.ranks(), self.rank);
        Task { collective: call.collective, ranks, rank, root: call.root as Rank }
    }

    /// The elements of the larger buffer.
    fn total(&self, call: &Call) -> usize {
        match call.collective {
            Collective::Barrier => 0,
            collective if collective.has_blocks() => call.count * self.task(call).ranks as usize,
            _ => call.count,
        }
    }

    pub fn choose(&self, call: &Call) -> Choice {
        let (collective, size) = (call.collective, call.data_type.size());
        let widening = if collective.reduces() { wide_size(call.data_type) / size } else { 1 } as u32;
        let (ranks, bytes) = (self.task(call).ranks, (self.total(call) * size) as u64);
        let is_ordered = self.settings.reproducible && depends_on_order(collective, call.data_type, call.operation);
        let chooser = Chooser { is_ordered, ..chooser(self.terms, self.settings, collective) };
        chooser.collective(&Query { collective, ranks, bytes, widening })
    }

    pub fn for_messages(&self) -> Chooser<'_> {
        chooser(self.terms, self.settings, Collective::Alltoall)
    }

    /// The input and the output, if this rank uses them.
    pub fn buffers(&self, call: &Call) -> [Option<Buffer>; 2] {
        let (task, block) = (self.task(call), call.count * call.data_type.size());
        [("input", call.input, task.input()), ("output", call.output.cast_const(), task.output())].map(
            |(name, start, holding)| {
                let has_all = holding == Holding::All && call.collective.has_blocks();
                let (blocks, before) = if has_all { (task.ranks as usize, self.rank as usize) } else { (1, 0) };
                let buffer = Buffer { name, start, bytes: blocks * block, own: start.addr() + before * block };
                (holding != Holding::Nothing && call.count > 0).then_some(buffer)
            },
        )
    }
}

impl Plans {
    /// `is_lasting` is for a call that a graph keeps.
    pub fn find(&mut self, call: &Call, is_lasting: bool, planner: &Planner, arena: &mut Arena) -> Result<Plan> {
        let is_in_place = matches!(planner.buffers(call), [Some(input), Some(output)] if input.own == output.own);
        let key = (Signature::of(call).hash(), call.count, is_in_place);
        if let Some(&plan) = self.plans.get(&key).filter(|plan| plan.is_lasting || !is_lasting) {
            return Ok(plan);
        }
        let mut plan = self.make(call, is_in_place, planner, arena)?;
        (plan.item.name, plan.is_lasting) =
            (unpoisoned(planner.names.lock()).give(Signature::of(call), is_lasting), is_lasting);
        if self.plans.len() == MAX_PLANS {
            self.plans.clear();
        }
        self.plans.insert(key, plan);
        Ok(plan)
    }

    fn make(&mut self, call: &Call, is_in_place: bool, planner: &Planner, arena: &mut Arena) -> Result<Plan> {
        let (Planner { terms, settings, .. }, signature) = (planner, Signature::of(call));
        let (task, collective, total) = (planner.task(call), call.collective, planner.total(call));
        let Choice { strategy, protocol, nanoseconds } = planner.choose(call);
        let lends = terms.lends && protocol == Protocol::Simple;
        let key = (strategy.to_string(), collective, task.root, is_in_place, lends);
        let program = match self.programs.get(&key) {
            Some(&known) => known,
            None => {
                *self.programs.entry(key).or_insert(Program::new(&strategy, &task, is_in_place, lends, planner, arena)?)
            }
        };

        let length =
            if collective.has_blocks() { call.count } else { total.div_ceil(program.chunks).next_multiple_of(GRAIN) };
        let mut cut = layout::Call {
            total: total as u64,
            length: length as u64,
            fingerprint: signature.hash() >> FINGERPRINT_SHIFT << FINGERPRINT_SHIFT,
            divisor: match collective {
                Collective::Scan => task.rank + 1,
                Collective::ExclusiveScan => task.rank.max(1),
                _ => task.ranks,
            },
            ..layout::Call::new(call.data_type, collective.reduces().then_some(call.operation), protocol)
        };
        let tile = settings.segment.bytes(collective).map(|bytes| bytes / call.data_type.size() / program.chunks);
        let tiles = cut.cut(terms, Limits { cells: program.cells * program.in_flight, tile });
        let tiles = tiles.filter(|&tiles| tiles <= i32::MAX as usize).ok_or_else(|| {
            Error::new(
                ErrorKind::Setting,
                format!("{signature} by {strategy} needs more TUTTI_GPU_MEMORY or TUTTI_SEGMENT"),
            )
        })?;
        if task.rank == 0 {
            let (protocol, channels, time) = (protocol.name(), cut.channels, nanoseconds / 1e3);
            let line = format_args!(
                "{signature} on GPUs runs {strategy:#} with {protocol}, {channels} channels and {tiles} tiles: \
                 the cost model's {time:.1} us is the least that the settings allow"
            );
            settings.log(Level::Debug, line);
        }
        let item = Item {
            program: program.address,
            program_words: program.words,
            strands: program.strands,
            tiles: tiles as u32,
            in_flight: program.in_flight as u32,
            cells: program.cells as u32,
            call: cut,
            ..bytemuck::Zeroable::zeroed()
        };
        Ok(Plan { item, waits: program.links * tiles * cut.turns as usize, is_lasting: false })
    }
}

impl Program {
    fn new(
        strategy: &Strategy,
        task: &Task,
        is_in_place: bool,
        lends: bool,
        planner: &Planner,
        arena: &mut Arena,
    ) -> Result<Self> {
        let terms = planner.terms;
        let schedule = strategy.schedule(task, Some(&terms.layout));
        // A tile for each of a hierarchy's three stages, or for each of two trees.
        let in_flight = schedule.lanes.len().min(3);
        let draft =
            lower(&schedule, task, Variant { is_in_place, lends, in_flight }, |end| planner.links.open(end, terms))?;
        let widest = draft.steps().map(|step| step.sources.len() + step.destinations.len()).max().unwrap_or(0);
        if widest > MAX_OPERANDS || draft.strands.len() > MAX_STRANDS {
            let message =
                format!("{strategy} cannot run {} on {} GPUs: it has too many peers", task.collective, task.ranks);
            return Err(Error::new(ErrorKind::Setting, message));
        }
        let words = draft.finish();
        Ok(Self {
            address: arena.keep(&words)?,
            words: words.len() as u32,
            strands: draft.strands.len() as u32,
            chunks: schedule.chunks as usize,
            cells: usize::from(schedule.scratch) * schedule.room as usize,
            in_flight,
            links: draft.steps().map(Step::links).sum(),
        })
    }
}

//! Turns collectives into work items, and remembers them.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use tutti_plan::gpu::{Choice, Chooser, Protocol, Route, Terms};
use tutti_plan::{BufferExtent, Collective, Query, Rank, Schedule, Task};
use tutti_runtime::{Call, Error, ErrorKind, Result, Settings, Signature, depends_on_order};
use tutti_settings::Level;

use crate::call::{GRAIN, Limits, widening};
use crate::choice::chooser;
use crate::layout::{
    self, Address, FINGERPRINT_SHIFT, Item, Link, MAX_OPERANDS, MAX_STRANDS, NAME_BITS, Place, Storage,
};
use crate::links::End;
use crate::lower::{Variant, lower, tiles_in_flight};
use crate::program::{Draft, Step};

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
    /// Without a call or tiles.
    item: Item,
    /// The link operands of all its moves.
    link_uses: usize,
    /// A bit for each kind of operand that it has on direct links, on carried links, and in scratch memory.
    kinds: [u8; 3],
}

/// The signatures that the kernel's records stand for.
#[derive(Default)]
pub struct Names {
    given: usize,
    signatures: HashMap<u32, Signature>,
    lasting: usize,
}

impl Names {
    pub fn give(&mut self, signature: Signature, is_lasting: bool) -> u32 {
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
}

#[derive(Default)]
pub struct Plans {
    /// By the signature's hash and its count, which together give the signature, and by whether the call is in place.
    plans: HashMap<(u64, usize, bool), Plan>,
    /// By strategy, collective and root.
    programs: HashMap<(String, Collective, Rank, Variant), Program>,
}

impl<'a> Planner<'a> {
    pub fn task(&self, call: &Call) -> Task {
        let ranks = self.terms.layout.ranks();
        let rank = self.rank;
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
        let collective = call.collective;
        let size = call.data_type.size();
        let widening = widening(call.data_type, collective.reduces().then_some(call.operation)).factor as u32;
        let ranks = self.task(call).ranks;
        let bytes = (self.total(call) * size) as u64;
        let is_ordered = self.settings.reproducible && depends_on_order(collective, call.data_type, call.operation);
        let chooser = Chooser { is_ordered, ..chooser(self.terms, self.settings, collective) };
        chooser.collective(&Query { collective, ranks, bytes, widening })
    }

    pub fn for_messages(&self) -> Chooser<'a> {
        chooser(self.terms, self.settings, Collective::Alltoall)
    }

    /// The input and the output, if this rank uses them.
    pub fn buffers(&self, call: &Call) -> [Option<Buffer>; 2] {
        let task = self.task(call);
        let block = call.count * call.data_type.size();
        [("input", call.input, task.input()), ("output", call.output.cast_const(), task.output())].map(
            |(name, start, holding)| {
                let has_all = holding == BufferExtent::All && call.collective.has_blocks();
                let (blocks, before) = if has_all { (task.ranks as usize, self.rank as usize) } else { (1, 0) };
                let buffer = Buffer { name, start, bytes: blocks * block, own: start.addr() + before * block };
                (holding != BufferExtent::Nothing && call.count > 0).then_some(buffer)
            },
        )
    }
}

impl Plans {
    /// `is_lasting` is for a call that a graph keeps. For a new plan, `open` gives links, `keep` puts a program on the
    /// GPU, and `name` gives the name under which the kernel reports it.
    pub fn find(
        &mut self,
        call: &Call,
        is_lasting: bool,
        planner: &Planner,
        open: impl FnMut(End) -> Result<Link>,
        keep: impl FnOnce(&[u64]) -> Result<Address>,
        name: impl FnOnce(Signature, bool) -> u32,
    ) -> Result<Plan> {
        let is_in_place = matches!(planner.buffers(call), [Some(input), Some(output)] if input.own == output.own);
        let key = (Signature::of(call).hash(), call.count, is_in_place);
        if let Some(&plan) = self.plans.get(&key).filter(|plan| plan.is_lasting || !is_lasting) {
            return Ok(plan);
        }
        let mut plan = self.make(call, is_in_place, planner, open, keep)?;
        plan.item.name = name(Signature::of(call), is_lasting);
        plan.is_lasting = is_lasting;
        if self.plans.len() == MAX_PLANS {
            self.plans.clear();
        }
        self.plans.insert(key, plan);
        Ok(plan)
    }

    fn make(
        &mut self,
        call: &Call,
        is_in_place: bool,
        planner: &Planner,
        open: impl FnMut(End) -> Result<Link>,
        keep: impl FnOnce(&[u64]) -> Result<Address>,
    ) -> Result<Plan> {
        let Planner { terms, settings, .. } = planner;
        let signature = Signature::of(call);
        let task = planner.task(call);
        let collective = call.collective;
        let operation = collective.reduces().then_some(call.operation);
        let Choice { strategy, protocol, nanoseconds } = planner.choose(call);
        let refuse =
            |cause| Error::new(ErrorKind::Setting, format!("{signature} by {strategy} on {} GPUs {cause}", task.ranks));

        let schedule = strategy.schedule(&task, Some(&terms.layout));
        let chunks = schedule.chunks as usize;
        let total = planner.total(call);
        let length = if collective.has_blocks() { call.count } else { total.div_ceil(chunks).next_multiple_of(GRAIN) };
        let route = Route::of_collective(terms, &strategy, collective, widening(call.data_type, operation));
        let spread = route.spread(terms, protocol, length * call.data_type.size());

        let variant = Variant { is_in_place, lends: terms.lends && protocol == Protocol::Simple, width: spread.width };
        let key = (strategy.to_string(), collective, task.root, variant);
        let program = match self.programs.get(&key) {
            Some(&known) => known,
            None => {
                let draft = lower(&schedule, &task, variant, open)?;
                if draft.strands.len() > MAX_STRANDS || draft.steps().any(|step| step.operands().count() > MAX_OPERANDS)
                {
                    return Err(refuse("has too many peers"));
                }
                *self.programs.entry(key).or_insert(Program::new(&draft, &schedule, keep)?)
            }
        };

        let mut item = program.item;
        item.call = layout::Call {
            total: total as u64,
            length: length as u64,
            fingerprint: signature.hash() >> FINGERPRINT_SHIFT << FINGERPRINT_SHIFT,
            divisor: match collective {
                Collective::Scan => task.rank + 1,
                Collective::ExclusiveScan => task.rank.max(1),
                _ => task.ranks,
            },
            scratch_shift: (call.data_type.size() * route.scratch).ilog2() as u8,
            ..layout::Call::new(call.data_type, operation, protocol)
        };
        if !program.fits(route, &item.call) {
            return Err(refuse("holds wider elements than was foreseen"));
        }
        let tile = settings.segment.bytes(collective).map(|bytes| bytes / call.data_type.size() / chunks);
        let limits = Limits { cells: (item.cells * item.in_flight) as usize, overlaps: item.in_flight > 1, tile };
        let tiles = item.call.cut(terms, spread, limits).filter(|&tiles| tiles <= i32::MAX as usize);
        let tiles = tiles.ok_or_else(|| refuse("needs more TUTTI_GPU_MEMORY or TUTTI_SEGMENT"))?;
        item.tiles = tiles as u32;
        if task.rank == 0 {
            let line = format_args!(
                "{signature} on GPUs runs {strategy:#} with {}, {} channels and {tiles} tiles: the cost model's {:.1} us \
                 is the least that the settings allow",
                protocol.name(),
                item.call.channels,
                nanoseconds / 1e3
            );
            settings.log(Level::Debug, line);
        }
        Ok(Plan { item, waits: program.link_uses * tiles * item.call.turns as usize, is_lasting: false })
    }
}

impl Program {
    fn new(draft: &Draft, schedule: &Schedule, keep: impl FnOnce(&[u64]) -> Result<Address>) -> Result<Self> {
        let mut kinds = [0; 3];
        for operand in draft.steps().flat_map(Step::operands) {
            let store = match operand.place {
                Place::Link => usize::from(draft.links[operand.index as usize].traits & Link::CARRIED != 0),
                Place::Scratch => 2,
                Place::Input | Place::Output => continue,
            };
            kinds[store] |= 1 << operand.kind;
        }
        let words = draft.finish();
        let item = Item {
            program: keep(&words)?,
            program_words: words.len() as u32,
            strands: draft.strands.len() as u32,
            links: draft.links.len() as u32,
            in_flight: tiles_in_flight(schedule) as u32,
            cells: u32::from(schedule.scratch) * schedule.room,
            ..bytemuck::Zeroable::zeroed()
        };
        Ok(Self { item, link_uses: draft.steps().map(Step::links).sum(), kinds })
    }

    /// Whether its slices fit the room that `route` gives them. All ranks must cut alike, so the route is worked out
    /// from the algorithms' traits and not from one rank's schedule.
    fn fits(&self, route: Route, call: &layout::Call) -> bool {
        let factor = |kind: usize| {
            if call.forms[kind] == Storage::Wide as u8 { 1 << (call.wide_shift - call.narrow_shift) } else { 1 }
        };
        let widest =
            |kinds: u8| (0..call.forms.len()).filter(|kind| kinds >> kind & 1 == 1).map(factor).max().unwrap_or(0);
        self.kinds
            .into_iter()
            .zip([route.direct, route.carried, route.scratch])
            .all(|(kinds, room)| widest(kinds) <= room)
    }
}

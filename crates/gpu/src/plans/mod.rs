//! Turns collectives into work items for the kernel, and caches them. [`Plans::find`] is the entry point.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use tutti_plan::gpu::{Choice, GRAIN, Protocol, Route, Sizes, Slicing, Spread, Width};
use tutti_plan::{Collective, Rank, Unrolled};
use tutti_runtime::{Call, Error, ErrorKind, Result, Signature};
use tutti_settings::Level;

use crate::call::widening;
use crate::counts::Counts;
use crate::layout::{
    self, Address, FINGERPRINT_SHIFT, Item, Link, MAX_OP_QUEUES, MAX_OPERANDS, NAME_BITS, Place, Storage,
};
use crate::links::End;
use crate::lower::{Variant, lower};
use crate::planner::Planner;
use crate::program::{ProgramBuilder, Step};

const MAX_PLANS: usize = 4096;
/// A *name* is the number by which the kernel reports a call's signature. Names below this are reused, long after their
/// plans have left the cache. Calls captured in CUDA graphs get names from here on.
const PASSING_NAMES: usize = 1 << 16;

/// A work item without its buffers.
#[derive(Clone, Copy)]
pub struct Plan {
    pub item: Item,
    /// The most times that it can block on another rank. A gated launch needs one more pass for each.
    pub waits: usize,
    is_lasting: bool,
}

#[derive(Clone, Copy)]
struct Program {
    /// Without a call, segments or the address of its words.
    item: Item,
    /// The link operands of all its moves.
    link_uses: usize,
    /// A bit for each kind of operand that it has on direct links, on proxied links, and in scratch memory.
    direct_kinds: u8,
    proxied_kinds: u8,
    scratch_kinds: u8,
}

/// Maps the names in the kernel's records to call signatures.
#[derive(Default)]
pub struct Names {
    given: usize,
    signatures: HashMap<u32, Signature>,
    lasting: usize,
    /// The names of captured calls, by their signatures' hashes. A call that is captured again keeps its name.
    captured: HashMap<u64, u32>,
}

impl Names {
    pub fn give(&mut self, signature: Signature, is_lasting: bool) -> u32 {
        let key = signature.hash();
        if let Some(&name) = self.captured.get(&key).filter(|name| self.signatures.get(name) == Some(&signature)) {
            return name;
        }
        let (count, first, most) = match is_lasting {
            true => (&mut self.lasting, PASSING_NAMES, (1 << NAME_BITS) - PASSING_NAMES),
            false => (&mut self.given, 0, PASSING_NAMES),
        };
        let name = (first + *count % most) as u32;
        *count += 1;
        self.signatures.insert(name, signature);
        if is_lasting {
            self.captured.insert(key, name);
        }
        name
    }

    /// A record's number and signature.
    pub fn read(&self, record: u64) -> Option<(u64, Signature)> {
        let signature = self.signatures.get(&((record % (1 << NAME_BITS)) as u32))?;
        Some((record >> NAME_BITS, *signature)).filter(|&(sequence, _)| sequence > 0)
    }
}

/// What a new plan needs from the engine.
pub trait Resources {
    /// This rank's end of a link.
    fn open(&mut self, end: End) -> Result<Link>;

    /// Puts a program on the GPU for the life of the communicator.
    fn keep(&mut self, words: &[u64]) -> Result<Address>;

    /// Puts a program on the GPU for the launch that is being queued.
    fn store(&mut self, words: &[u64]) -> Result<Address>;

    /// The name under which the kernel reports a call.
    fn name(&mut self, signature: Signature, is_lasting: bool) -> u32;
}

#[derive(Default)]
pub struct Plans {
    /// By the signature's hash and its count, which together give the signature, and by whether the call is in place.
    plans: HashMap<(u64, usize, bool), Plan>,
    /// By strategy, collective and root.
    programs: HashMap<(String, Collective, Rank, Variant), Program>,
}

impl Plans {
    /// The plan for `call`. `is_lasting` is for a call that is captured in a CUDA graph.
    pub fn find(
        &mut self,
        call: &Call,
        is_lasting: bool,
        planner: &Planner,
        engine: &mut impl Resources,
    ) -> Result<Plan> {
        let is_in_place = planner.is_in_place(call);
        let key = (Signature::of(call).hash(), call.count, is_in_place);
        if let Some(&plan) = self.plans.get(&key).filter(|plan| plan.is_lasting || !is_lasting) {
            return Ok(plan);
        }
        let selected = Selected::new(call, planner)?;
        let mut plan = match call.blocks {
            Some(_) => selected.plan_with_counts(engine)?,
            None => self.plan(&selected, engine)?,
        };
        plan.item.name = engine.name(selected.signature, is_lasting);
        plan.is_lasting = is_lasting;
        // The program of a call with per-rank counts contains buffer addresses, so it is not cached.
        if call.blocks.is_none() {
            if self.plans.len() == MAX_PLANS {
                self.plans.clear();
            }
            self.plans.insert(key, plan);
        }
        Ok(plan)
    }

    fn plan(&mut self, selected: &Selected, engine: &mut impl Resources) -> Result<Plan> {
        let task = selected.unrolled.task();
        let key = (selected.choice.strategy.to_string(), task.collective, task.root, selected.variant);
        let program = match self.programs.get(&key) {
            Some(&known) => known,
            None => {
                let builder = lower(&selected.unrolled, selected.variant, |end| engine.open(end))?;
                let mut program = Program::new(&builder, &selected.unrolled);
                selected.upload(&builder, &mut program.item, |words| engine.keep(words))?;
                *self.programs.entry(key).or_insert(program)
            }
        };
        selected.cut(program)
    }
}

/// A call with its algorithm and its links chosen.
struct Selected<'a> {
    call: &'a Call,
    planner: &'a Planner<'a>,
    signature: Signature,
    fingerprint: u64,
    choice: Choice,
    unrolled: Unrolled,
    /// The elements of the longest chunk.
    length: usize,
    route: Route,
    spread: Spread,
    variant: Variant,
}

impl<'a> Selected<'a> {
    fn new(call: &'a Call, planner: &'a Planner<'a>) -> Result<Self> {
        let config = planner.config;
        let collective = call.collective;
        let choice = planner.choose(call);
        let unrolled = choice
            .strategy
            .unroll(planner.task(call), Some(&config.layout), tutti_plan::WireFormat::Plain)
            .map_err(Error::argument)?;
        let length = match &call.blocks {
            Some(blocks) => blocks.longest(),
            None if collective.has_blocks() => call.count,
            None => planner.total(call).div_ceil(unrolled.schedule().chunks as usize).next_multiple_of(GRAIN),
        };
        let widening = widening(call.data_type, collective.reduces().then_some(call.operation));
        let route = Route::of_collective(config, &choice.strategy, collective, widening);
        let spread = route.spread(config, choice.protocol, length * call.data_type.size());
        let is_in_place = planner.is_in_place(call);
        let variant = match collective {
            // Its ranks do not know each other's lengths, so nothing about its links may depend on those.
            Collective::Alltoallv => Variant { is_in_place, lends: false, width: Width::Narrow },
            _ => {
                Variant { is_in_place, lends: config.lends && choice.protocol == Protocol::Simple, width: spread.width }
            }
        };
        let (signature, fingerprint) = Signature::with_fingerprint(call);
        Ok(Self { call, planner, signature, fingerprint, choice, unrolled, length, route, spread, variant })
    }

    fn refuse(&self, cause: &str) -> Error {
        let Self { signature, choice: Choice { strategy, .. }, .. } = self;
        let ranks = self.unrolled.task().ranks;
        Error::new(ErrorKind::Setting, format!("{signature} by {strategy} on {ranks} GPUs {cause}"))
    }

    /// Has `store` put a program where the kernel reads it, and tells `item` where that is.
    fn upload(
        &self,
        builder: &ProgramBuilder,
        item: &mut Item,
        store: impl FnOnce(&[u64]) -> Result<Address>,
    ) -> Result<()> {
        if builder.op_queues.len() > MAX_OP_QUEUES || builder.steps().any(|step| step.operands().count() > MAX_OPERANDS)
        {
            return Err(self.refuse("has too many peers"));
        }
        let words = builder.finish();
        item.program = store(&words)?;
        item.program_words = words.len() as u32;
        item.op_queues = builder.op_queues.len() as u32;
        Ok(())
    }

    fn plan_with_counts(&self, engine: &mut impl Resources) -> Result<Plan> {
        let blocks = self.call.blocks.as_deref().expect("the call has counts");
        let counts = Counts { call: self.call, blocks, task: self.unrolled.task() };
        let mut builder = lower(&self.unrolled, self.variant, |end| engine.open(end))?;
        let program = Program::new(&builder, &self.unrolled);
        let mut plan;
        if self.call.collective == Collective::Alltoallv {
            counts.bind_pairs(&mut builder, &self.planner.model(Collective::Alltoallv));
            let calls = || builder.steps().filter_map(|step| Some((step, step.call?)));
            let channels = calls().map(|(_, call)| call.channels).max().unwrap_or(1);
            let item = Item { segments: 1, call: layout::Call { channels, ..self.describe() }, ..program.item };
            let waits = calls().map(|(step, call)| step.links() * call.turns as usize).sum();
            plan = Plan { item, waits, is_lasting: false };
        } else {
            plan = self.cut(program)?;
            counts.bind(&mut builder, plan.item.call);
        }
        self.upload(&builder, &mut plan.item, |words| engine.store(words))?;
        Ok(plan)
    }

    /// The call as the kernel needs it, before it is cut.
    fn describe(&self) -> layout::Call {
        let Self { call, route, .. } = self;
        let task = self.unrolled.task();
        layout::Call {
            total: self.planner.total(call) as u64,
            length: self.length as u64,
            fingerprint: self.fingerprint >> FINGERPRINT_SHIFT << FINGERPRINT_SHIFT,
            divisor: task.divisor(),
            scratch_shift: (call.data_type.size() * route.scratch).ilog2() as u8,
            ..layout::Call::new(
                call.data_type,
                task.collective.reduces().then_some(call.operation),
                self.choice.protocol,
            )
        }
    }

    /// Cuts the call into segments and slices that fit the links and the scratch memory.
    fn cut(&self, program: Program) -> Result<Plan> {
        let described = self.describe();
        if !program.fits(self.route, &described) {
            return Err(self.refuse("holds wider elements than was foreseen"));
        }
        let element_bytes = self.call.data_type.size();
        let sizes = Sizes {
            length: self.length,
            element_bytes,
            scratch_element_bytes: element_bytes * self.route.scratch,
            scratch_chunks: program.item.cells as usize,
            in_flight: program.item.in_flight as usize,
            segment: self.choice.segment.map(|bytes| bytes / element_bytes / self.unrolled.schedule().chunks as usize),
        };
        let slicing =
            Slicing::new(self.planner.config, self.spread, sizes).filter(|it| it.segments <= i32::MAX as usize);
        let slicing = slicing.ok_or_else(|| self.refuse("needs more TUTTI_GPU_MEMORY or TUTTI_SEGMENT"))?;
        self.log(slicing);
        let item = Item { segments: slicing.segments as u32, call: described.sliced(slicing), ..program.item };
        Ok(Plan { item, waits: program.link_uses * slicing.segments * slicing.slices, is_lasting: false })
    }

    fn log(&self, Slicing { channels, segments, .. }: Slicing) {
        if self.planner.rank == 0 {
            let line = format_args!(
                "{} on GPUs runs {:#} with {}, {channels} channels and {segments} segments: the cost model's \
                 {:.1} us is the least that the settings allow",
                self.signature,
                self.choice.strategy,
                self.choice.protocol.name(),
                self.choice.nanoseconds / 1e3
            );
            self.planner.settings.log(Level::Debug, line);
        }
    }
}

impl Program {
    fn new(builder: &ProgramBuilder, unrolled: &Unrolled) -> Self {
        let schedule = unrolled.schedule();
        let item = Item {
            links: builder.links.len() as u32,
            in_flight: schedule.segments_in_flight() as u32,
            cells: u32::from(schedule.scratch) * schedule.scratch_chunks,
            ..bytemuck::Zeroable::zeroed()
        };
        let link_uses = builder.steps().map(Step::links).sum();
        let mut this = Self { item, link_uses, direct_kinds: 0, proxied_kinds: 0, scratch_kinds: 0 };
        for operand in builder.steps().flat_map(Step::operands) {
            let kinds = match operand.place {
                Place::Link if builder.links[operand.index as usize].traits & Link::PROXIED != 0 => {
                    &mut this.proxied_kinds
                }
                Place::Link => &mut this.direct_kinds,
                Place::Scratch => &mut this.scratch_kinds,
                Place::Input | Place::Output => continue,
            };
            *kinds |= 1 << operand.kind;
        }
        this
    }

    /// Whether its slices fit the room that `route` gives them. All ranks must cut alike, so the route is worked out
    /// from the algorithms' traits and not from one rank's schedule.
    fn fits(&self, route: Route, call: &layout::Call) -> bool {
        let factor = |kind: usize| {
            if call.forms[kind] == Storage::Wide as u8 { 1 << (call.wide_shift - call.narrow_shift) } else { 1 }
        };
        let widest =
            |kinds: u8| (0..call.forms.len()).filter(|kind| kinds >> kind & 1 == 1).map(factor).max().unwrap_or(0);
        widest(self.direct_kinds) <= route.direct
            && widest(self.proxied_kinds) <= route.proxied
            && widest(self.scratch_kinds) <= route.scratch
    }
}

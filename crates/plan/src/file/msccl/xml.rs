//! An MSCCL program as its XML has it: for each GPU, thread blocks that run steps in order.

use std::collections::BTreeSet;

use super::markup::{Element, Markup, Position};
use crate::Collective::{self, Allgather, Allreduce, Alltoall, ReduceScatter};
use crate::file::error::BadFile;
use crate::file::limits::{self, Accesses};
use crate::{Rank, Task};

pub(super) struct Program<'a> {
    pub shape: Shape,
    /// Whether the input and the output are one buffer.
    pub is_in_place: bool,
    /// Those of all ranks, in the order of ranks and ids.
    pub blocks: Vec<ThreadBlock<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub collective: Collective,
    pub ranks: u32,
    /// In the larger buffer.
    pub chunks: u32,
}

pub(super) struct ThreadBlock<'a> {
    pub rank: Rank,
    pub id: usize,
    pub sends_on: Option<Channel>,
    pub receives_on: Option<Channel>,
    pub steps: Vec<Instruction<'a>>,
}

/// A FIFO from one thread block to another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Channel {
    pub from: Rank,
    pub to: Rank,
    pub number: u32,
}

/// Every type of step is a case of this: it reduces what it receives and reads, and stores and sends the result.
pub(super) struct Instruction<'a> {
    pub position: Position<'a>,
    pub count: u32,
    pub receives: bool,
    pub reads: Vec<Address>,
    pub writes: Option<Address>,
    pub sends: bool,
    /// A step that must have finished, by its index in [`Program::blocks`] and its own.
    pub after: Option<(usize, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub buffer: Buffer,
    pub offset: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Buffer {
    Input,
    Output,
    Scratch,
}

/// One thing that a type of step does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Receive,
    ReadSource,
    ReadDestination,
    Write,
    Send,
}

const TYPES: [(&str, &[Effect]); 9] = {
    use Effect::{ReadDestination, ReadSource, Receive, Send, Write};
    [
        ("s", &[ReadSource, Send]),
        ("r", &[Receive, Write]),
        ("rcs", &[Receive, Write, Send]),
        ("rrs", &[Receive, ReadSource, Send]),
        ("rrc", &[Receive, ReadSource, Write]),
        ("rrcs", &[Receive, ReadSource, Write, Send]),
        ("cpy", &[ReadSource, Write]),
        ("re", &[ReadSource, ReadDestination, Write]),
        ("nop", &[]),
    ]
};

impl Shape {
    pub fn task(self, rank: Rank) -> Task {
        Task { collective: self.collective, ranks: self.ranks, rank, root: 0 }
    }

    /// The chunks in a rank's block.
    pub fn parts(self) -> u32 {
        self.task(0).parts(self.chunks)
    }
}

pub(super) fn read(source: &str) -> Result<Program<'_>, BadFile> {
    let markup = Markup::parse(source)?;
    let algo = markup.root().check_name("algo")?;
    let shape = shape(algo)?;
    let is_in_place = algo.choice("inplace", &[("0", false), ("1", true)])?;
    let gpus = algo.numbered("gpu", "id")?;
    if gpus.len() != shape.ranks as usize {
        return Err(algo.refusal(&format!("has ngpus=\"{}\", but {} <gpu> elements", shape.ranks, gpus.len())));
    }
    let mut reader = Reader { shape, blocks: Vec::new(), accesses: Accesses::default() };
    for (rank, gpu) in (0..).zip(gpus) {
        reader.add_gpu(rank, gpu)?;
    }
    Ok(Program { shape, is_in_place, blocks: reader.blocks })
}

fn shape(algo: Element) -> Result<Shape, BadFile> {
    // The XML has no place for a root.
    let is_known = |it: &Collective| matches!(it, Allreduce | Allgather | ReduceScatter | Alltoall);
    let collective = Collective::named(algo.text("coll")?).filter(is_known);
    let collective =
        collective.ok_or_else(|| algo.bad_value("coll", "allreduce, allgather, reduce_scatter or alltoall"))?;
    let ranks = algo.number("ngpus")?;
    let chunks = algo.number("nchunksperloop")?;
    let refusal = |cause| algo.position().refusal(cause);
    limits::check_ranks(ranks).map_err(refusal)?;
    limits::check_cells(ranks, chunks, 0).map_err(refusal)?;
    let unit = if collective.has_blocks() { ranks } else { 1 };
    if chunks == 0 || !chunks.is_multiple_of(unit) {
        return Err(algo.bad_value("nchunksperloop", &format!("a positive multiple of {unit}")));
    }
    Ok(Shape { collective, ranks, chunks })
}

struct Reader<'a> {
    shape: Shape,
    blocks: Vec<ThreadBlock<'a>>,
    accesses: Accesses,
}

impl<'a> Reader<'a> {
    fn add_gpu(&mut self, rank: Rank, gpu: Element<'_, 'a>) -> Result<(), BadFile> {
        let first = self.blocks.len();
        let elements = gpu.numbered("tb", "id")?;
        let steps: Vec<_> = elements.iter().map(|tb| tb.numbered("step", "s")).collect::<Result<_, _>>()?;
        let mut channels = BTreeSet::new();
        for (id, &tb) in elements.iter().enumerate() {
            let number = tb.number("chan")?;
            let sends_on = self.peer(tb, "send", rank)?.map(|to| Channel { from: rank, to, number });
            let receives_on = self.peer(tb, "recv", rank)?.map(|from| Channel { from, to: rank, number });
            if let Some(Channel { from, to, .. }) =
                sends_on.into_iter().chain(receives_on).find(|&it| !channels.insert(it))
            {
                return Err(tb.refusal(&format!("shares channel {number} from rank {from} to rank {to} with another")));
            }
            let mut block = ThreadBlock { rank, id, sends_on, receives_on, steps: Vec::new() };
            for &step in &steps[id] {
                let after = dependency(step, &steps)?.map(|(id, index)| (first + id, index));
                block.steps.push(Instruction { after, ..self.instruction(step, &block)? });
            }
            self.blocks.push(block);
        }
        Ok(())
    }

    fn peer(&self, tb: Element, name: &str, rank: Rank) -> Result<Option<Rank>, BadFile> {
        match tb.optional_number(name)? {
            Some(peer) if peer == rank || peer >= self.shape.ranks => Err(tb.bad_value(name, "another rank, or -1")),
            peer => Ok(peer),
        }
    }

    fn instruction(&mut self, step: Element<'_, 'a>, block: &ThreadBlock) -> Result<Instruction<'a>, BadFile> {
        let effects = step.choice("type", &TYPES)?;
        let has = |effect| effects.contains(&effect);
        if has(Effect::Send) && block.sends_on.is_none() {
            return Err(step.refusal("sends, but its <tb> names no rank in `send`"));
        }
        if has(Effect::Receive) && block.receives_on.is_none() {
            return Err(step.refusal("receives, but its <tb> names no rank in `recv`"));
        }
        let count = if effects.is_empty() { 0 } else { step.number("cnt")? };
        self.accesses.add(count.into(), effects.len() as u64).map_err(|cause| step.position().refusal(cause))?;

        let source = has(Effect::ReadSource).then(|| address(step, "srcbuf", "srcoff")).transpose()?;
        let writes = has(Effect::Write).then(|| address(step, "dstbuf", "dstoff")).transpose()?;
        Ok(Instruction {
            position: step.position(),
            count,
            receives: has(Effect::Receive),
            reads: source.into_iter().chain(writes.filter(|_| has(Effect::ReadDestination))).collect(),
            writes,
            sends: has(Effect::Send),
            after: None,
        })
    }
}

fn address(step: Element, buffer: &str, offset: &str) -> Result<Address, BadFile> {
    let buffer = step.choice(buffer, &[("i", Buffer::Input), ("o", Buffer::Output), ("s", Buffer::Scratch)])?;
    Ok(Address { buffer, offset: step.number(offset)?.into() })
}

/// The thread block and the step that `step` waits for. `steps` has those of each of its rank's thread blocks.
fn dependency(step: Element, steps: &[Vec<Element>]) -> Result<Option<(usize, usize)>, BadFile> {
    let Some(id) = step.optional_number("depid")? else { return Ok(None) };
    let index = step.number("deps")? as usize;
    if steps.get(id as usize).is_none_or(|steps| index >= steps.len()) {
        return Err(step.refusal(&format!("waits for step {index} of thread block {id}, which does not exist")));
    }
    Ok(Some((id as usize, index)))
}

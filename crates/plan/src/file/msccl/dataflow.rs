//! Runs a program on symbolic values, over channels that buffer without limit, and checks its outputs.

use std::collections::{BTreeMap, VecDeque};

use super::values::{Clash, Value, ValueId, Values};
use super::xml::{Address, Buffer, Channel, Instruction, Program, Shape};
use crate::file::error::BadFile;
use crate::listing::counted;
use crate::{BufferExtent, Collective, Rank};

/// What a correct program computes.
pub(super) struct Dataflow {
    pub shape: Shape,
    pub values: Vec<Value>,
    /// The values that end in the outputs, each with its chunk there.
    pub outputs: Vec<(ValueId, u32)>,
}

/// A step, by its index in [`Program::blocks`] and its own.
type StepId = (usize, usize);

/// What a chunk of memory or of a message holds. Garbage is a flaw only if it reaches an output.
type Content = Result<ValueId, (StepId, Garbage)>;

#[derive(Clone, Copy)]
enum Garbage {
    Unwritten(Address),
    Clash(Clash),
    /// A reduction in a collective that has no operation.
    Folded,
}

struct Message {
    sender: StepId,
    level: u32,
    chunks: Vec<Content>,
}

/// What a thread block can wait for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Finished(StepId),
    Sent(Channel),
}

struct Machine<'a> {
    program: &'a Program<'a>,
    values: Values,
    /// What has been read or written, with the step that wrote it.
    memory: BTreeMap<(Rank, Address), (Content, Option<StepId>)>,
    channels: BTreeMap<Channel, VecDeque<Message>>,
    /// For each thread block, the level at which each of its steps so far has finished.
    finished: Vec<Vec<u32>>,
    waiting: BTreeMap<Event, Vec<usize>>,
    ready: VecDeque<usize>,
}

impl Dataflow {
    pub fn run(program: &Program) -> Result<Self, BadFile> {
        let mut machine = Machine {
            program,
            values: Values::new(program.shape.ranks),
            memory: BTreeMap::new(),
            channels: BTreeMap::new(),
            finished: vec![Vec::new(); program.blocks.len()],
            waiting: BTreeMap::new(),
            ready: (0..program.blocks.len()).collect(),
        };
        while let Some(block) = machine.ready.pop_front() {
            machine.advance(block)?;
        }
        machine.check_end()?;
        let outputs = machine.outputs()?;
        Ok(Self { shape: program.shape, values: machine.values.all, outputs })
    }
}

impl<'a> Machine<'a> {
    fn instruction(&self, (block, index): StepId) -> &'a Instruction<'a> {
        &self.program.blocks[block].steps[index]
    }

    fn name(&self, (block, index): StepId) -> String {
        let block = &self.program.blocks[block];
        format!("rank {}, thread block {}, step {index}", block.rank, block.id)
    }

    fn refusal(&self, step: StepId, cause: &str) -> BadFile {
        self.instruction(step).position.refusal(format!("{}: {cause}", self.name(step)))
    }

    /// What keeps a thread block from its next step, if anything does.
    fn obstacle(&self, step: StepId) -> Option<Event> {
        let instruction = self.instruction(step);
        let unfinished = instruction.after.filter(|&(block, index)| index >= self.finished[block].len());
        let channel = self.program.blocks[step.0].receives_on.filter(|_| instruction.receives);
        let empty = channel.filter(|channel| self.channels.get(channel).is_none_or(VecDeque::is_empty));
        unfinished.map(Event::Finished).or(empty.map(Event::Sent))
    }

    fn advance(&mut self, block: usize) -> Result<(), BadFile> {
        for index in self.finished[block].len()..self.program.blocks[block].steps.len() {
            if let Some(event) = self.obstacle((block, index)) {
                self.waiting.entry(event).or_default().push(block);
                break;
            }
            self.execute((block, index))?;
        }
        Ok(())
    }

    fn signal(&mut self, event: Event) {
        self.ready.extend(self.waiting.remove(&event).unwrap_or_default());
    }

    fn execute(&mut self, step: StepId) -> Result<(), BadFile> {
        let block = &self.program.blocks[step.0];
        let instruction = self.instruction(step);
        let previous = self.finished[step.0].last().copied().unwrap_or(0);
        let mut level = previous.max(instruction.after.map_or(0, |(block, index)| self.finished[block][index]));

        let mut chunks = None;
        if let Some(channel) = block.receives_on.filter(|_| instruction.receives) {
            let message = self.receive(step, channel)?;
            level = level.max(message.level);
            chunks = Some(message.chunks);
        }
        for &first in &instruction.reads {
            let read = Vec::from_iter(addresses(first, instruction.count).map(|at| self.load(block.rank, at, step)));
            chunks = Some(match chunks {
                Some(held) => held.into_iter().zip(read).map(|(one, other)| self.fold(one, other, step)).collect(),
                None => read,
            });
        }
        let chunks = chunks.unwrap_or_default();
        // This matters only where the program lacks a dependency.
        level = chunks.iter().flatten().map(|&id| self.values.all[id].level).fold(level, u32::max);

        if let Some(first) = instruction.writes {
            for (address, &content) in addresses(first, instruction.count).zip(&chunks) {
                self.memory.insert((block.rank, self.resolve(block.rank, address)), (content, Some(step)));
            }
        }
        if let Some(channel) = block.sends_on.filter(|_| instruction.sends) {
            self.channels.entry(channel).or_default().push_back(Message { sender: step, level: level + 1, chunks });
            self.signal(Event::Sent(channel));
        }
        self.finished[step.0].push(level);
        self.signal(Event::Finished(step));
        Ok(())
    }

    /// The next message, with values that are the receiver's.
    fn receive(&mut self, step: StepId, channel: Channel) -> Result<Message, BadFile> {
        let message = self.channels.get_mut(&channel).and_then(VecDeque::pop_front);
        let mut message = message.expect("a step runs only when it has no obstacle");
        let expected = self.instruction(step).count;
        if message.chunks.len() != expected as usize {
            let sender = self.name(message.sender);
            let cause =
                format!("expects {}, but {sender} sends {}", counted(expected.into(), "chunk"), message.chunks.len());
            return Err(self.refusal(step, &cause));
        }
        for id in message.chunks.iter_mut().flatten() {
            *id = self.values.receive(*id, channel.to, message.level);
        }
        Ok(message)
    }

    fn fold(&mut self, one: Content, other: Content, step: StepId) -> Content {
        if !self.program.shape.collective.reduces() {
            return Err((step, Garbage::Folded));
        }
        self.values.fold(one?, other?).map_err(|clash| (step, Garbage::Clash(clash)))
    }

    /// In place, the smaller of the input and the output is this rank's block of the larger.
    fn resolve(&self, rank: Rank, address: Address) -> Address {
        let shape = self.program.shape;
        let own = u64::from(rank * shape.parts());
        match (shape.collective, address.buffer) {
            _ if !self.program.is_in_place => address,
            (Collective::Allgather, Buffer::Input) => Address { buffer: Buffer::Output, offset: own + address.offset },
            (Collective::Allgather, _) | (_, Buffer::Input | Buffer::Scratch) => address,
            (Collective::ReduceScatter, _) => Address { buffer: Buffer::Input, offset: own + address.offset },
            _ => Address { buffer: Buffer::Input, ..address },
        }
    }

    /// The chunks that one of a rank's buffers holds, as Tutti numbers them.
    fn held(&self, rank: Rank, extent: BufferExtent) -> std::ops::Range<u32> {
        let shape = self.program.shape;
        if extent == BufferExtent::Own { rank * shape.parts()..(rank + 1) * shape.parts() } else { 0..shape.chunks }
    }

    /// What is at an address, and which step put it there. An input becomes a value when it is first read.
    fn look_up(&mut self, rank: Rank, address: Address) -> Option<(Content, Option<StepId>)> {
        let address = self.resolve(rank, address);
        if let Some(&cell) = self.memory.get(&(rank, address)) {
            return Some(cell);
        }
        let input = self.resolve(rank, Address { buffer: Buffer::Input, offset: 0 });
        let offset = address.offset.checked_sub(input.offset).filter(|_| address.buffer == input.buffer)?;
        let chunk = self.held(rank, self.program.shape.task(rank).input()).nth(offset as usize)?;
        let cell = (Ok(self.values.input(rank, chunk)), None);
        self.memory.insert((rank, address), cell);
        Some(cell)
    }

    fn load(&mut self, rank: Rank, address: Address, step: StepId) -> Content {
        self.look_up(rank, address).map_or(Err((step, Garbage::Unwritten(address))), |(content, _)| content)
    }

    /// Checks that all steps have run, and all messages have been received.
    fn check_end(&self) -> Result<(), BadFile> {
        // A missing message is the likelier cause, if there are waits of both kinds.
        if let Some((&event, blocks)) = self.waiting.last_key_value() {
            let awaited = match event {
                Event::Finished(step) => format!("{} to finish", self.name(step)),
                Event::Sent(Channel { from, number, .. }) => format!("a message from rank {from} on channel {number}"),
            };
            let step = (blocks[0], self.finished[blocks[0]].len());
            return Err(self.refusal(step, &format!("waits for ever for {awaited}, however much links buffer")));
        }
        match self.channels.iter().find_map(|(channel, messages)| Some((channel.to, messages.front()?.sender))) {
            Some((to, sender)) => Err(self.refusal(sender, &format!("sends to rank {to}, which never receives it"))),
            None => Ok(()),
        }
    }

    fn outputs(&mut self) -> Result<Vec<(ValueId, u32)>, BadFile> {
        let shape = self.program.shape;
        let mut outputs = Vec::new();
        for rank in 0..shape.ranks {
            for (offset, chunk) in (0..).zip(self.held(rank, shape.task(rank).output())) {
                let untouched = |fault: &str| {
                    BadFile::anywhere(format!("rank {rank} never writes chunk {offset} of its output{fault}"))
                };
                let cell = self.look_up(rank, Address { buffer: Buffer::Output, offset });
                let (content, writer) = cell.ok_or_else(|| untouched(""))?;
                let id = content.map_err(|(step, garbage)| {
                    self.refusal(
                        step,
                        &format!("{}, and that ends in rank {rank}'s output", self.describe(step, garbage)),
                    )
                })?;
                if let Some(fault) = self.fault(&self.values.all[id], chunk) {
                    return Err(match writer {
                        Some(step) => self.refusal(step, &format!("leaves chunk {offset} of the output {fault}")),
                        None => untouched(&format!(", which leaves it {fault}")),
                    });
                }
                outputs.push((id, chunk));
            }
        }
        Ok(outputs)
    }

    /// What `step` did wrong, once the program has ended.
    fn describe(&self, step: StepId, garbage: Garbage) -> String {
        match garbage {
            Garbage::Unwritten(address) => {
                let buffer = match address.buffer {
                    Buffer::Input => "the input",
                    Buffer::Output => "the output",
                    Buffer::Scratch => "scratch",
                };
                let rank = self.program.blocks[step.0].rank;
                let writer = self.memory.get(&(rank, self.resolve(rank, address))).and_then(|&(_, writer)| writer);
                let when = match writer.filter(|writer| writer.0 != step.0) {
                    Some(writer) => format!("without waiting for its write by {}", self.name(writer)),
                    None => "before anything has written it".into(),
                };
                format!("reads chunk {} of {buffer} {when}", address.offset)
            }
            Garbage::Clash(Clash::Chunks(one, other)) => format!("adds chunk {one} of the inputs to chunk {other}"),
            Garbage::Clash(Clash::CountedTwice(rank)) => format!("counts rank {rank}'s input twice"),
            Garbage::Folded => "reduces in a collective that has no operation".into(),
        }
    }

    /// What is wrong with `value` as `chunk` of its rank's output.
    fn fault(&self, value: &Value, chunk: u32) -> Option<String> {
        let Shape { collective, ranks, .. } = self.program.shape;
        let parts = self.program.shape.parts();
        let wanted = if collective == Collective::Alltoall { value.rank * parts + chunk % parts } else { chunk };
        if value.chunk != wanted || (!collective.reduces() && value.lowest != chunk / parts) {
            let offset = if collective == Collective::Allgather { value.chunk % parts } else { value.chunk };
            return Some(format!("with chunk {offset} of rank {}'s input, which does not belong", value.lowest));
        }
        if !collective.reduces() || value.inputs == ranks {
            return None;
        }
        (0..ranks).find(|&rank| !self.values.holds(value, rank)).map(|rank| format!("without rank {rank}'s input"))
    }
}

fn addresses(first: Address, count: u32) -> impl Iterator<Item = Address> {
    (0..count).map(move |at| Address { offset: first.offset + u64::from(at), ..first })
}

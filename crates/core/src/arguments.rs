//! Checks the lengths of a collective's buffers, which makes them safe to hand to an engine as pointers.

use std::sync::Arc;

use tutti_plan::{BufferExtent, Task};

use crate::{Blocks, Call, Collective, DataType, Error, Layout, Meaning, Operation, Result, WireFormat, invalid};

/// One rank's part in a collective, which says which buffers it uses.
#[inline]
pub fn task(collective: Collective, root: usize, rank: usize, ranks: usize) -> Result<Task> {
    if root >= ranks {
        return Err(invalid(format_args!("{collective}: root is {root}, but there are {ranks} ranks")));
    }
    Ok(Task { collective, ranks: ranks as u32, rank: rank as u32, root: root as u32 })
}

/// An argument that holds elements. One that is only an input is never written.
#[derive(Clone, Copy)]
pub struct Buffer {
    /// What error messages call it.
    pub name: &'static str,
    /// Its first element.
    pub start: *mut u8,
    /// How many elements it has.
    pub len: usize,
}

/// A collective as a front end describes it. A buffer that the rank does not use is not looked at.
pub struct Arguments {
    /// What to compute.
    pub collective: Collective,
    /// The type of the numbers that make up an element.
    pub data_type: DataType,
    /// What they stand for.
    pub meaning: Meaning,
    /// How many of them the engine counts for each element, such as two for a complex number.
    pub lanes: usize,
    /// The bytes of an element.
    pub element_bytes: usize,
    /// The reduction; `Sum` where there is none.
    pub operation: Operation,
    /// For a pre-multiplied sum, the bits of this rank's factor.
    pub scale: u64,
    /// The root; zero where there is none.
    pub root: usize,
    /// What is read.
    pub input: Buffer,
    /// What is written.
    pub output: Buffer,
    /// Input and output are one buffer, which holds all blocks.
    pub is_one_buffer: bool,
    /// For `reduce_scatterv`, `scatterv` and `alltoallv`. It may also place the equal blocks of their plain forms.
    pub input_layout: Option<Box<Layout>>,
    /// The same for `allgatherv`, `gatherv` and `alltoallv`.
    pub output_layout: Option<Box<Layout>>,
    /// The format that the call asks for between hosts.
    pub compression: WireFormat,
    /// The f32s of [`Call::residual`].
    pub residual: Option<Buffer>,
}

impl Arguments {
    /// The call of rank `rank` of `ranks`. It touches nothing outside the two buffers.
    #[inline]
    pub fn bind(mut self, rank: usize, ranks: usize) -> Result<Call> {
        let Self { collective, data_type, meaning, operation, scale, root, .. } = self;
        // Which buffers count depends on the root, so a wrong one must not be reported as a wrong length.
        let task = task(collective, root, rank, ranks)?;
        let (count, own_start, blocks) =
            if collective.has_counts() || self.input_layout.is_some() || self.output_layout.is_some() {
                let (own_start, blocks) = self.blocks(task)?;
                (if collective.has_counts() { 0 } else { blocks.longest() }, own_start, Some(blocks))
            } else {
                let count = self.count(task)?;
                (count * self.lanes, rank * count, None)
            };
        let pointer = |buffer: Buffer, extent| match extent {
            BufferExtent::Nothing => std::ptr::null_mut(),
            BufferExtent::Own if self.is_one_buffer => buffer.start.wrapping_add(own_start * self.element_bytes),
            BufferExtent::Own | BufferExtent::All => buffer.start,
        };
        let input = pointer(self.input, task.input()).cast_const();
        let output = pointer(self.output, task.output());
        let residual = match self.residual {
            Some(Buffer { name, len, .. }) if collective == Collective::Allreduce && len != count => {
                return Err(invalid(format_args!("{name} has {len} elements, but the allreduce has {count}")));
            }
            // An empty buffer may have any address, but all ranks must agree that there is a residual.
            Some(Buffer { len: 0, .. }) => std::ptr::dangling_mut(),
            Some(buffer) => buffer.start.cast(),
            None => std::ptr::null_mut(),
        };
        Ok(Call {
            collective,
            data_type,
            meaning,
            operation,
            scale,
            root,
            count,
            input,
            output,
            blocks,
            has_private_counts: false,
            compression: self.compression,
            residual,
        })
    }

    /// The elements in the vector, or in one rank's block.
    #[inline]
    fn count(&self, task: Task) -> Result<usize> {
        let ranks = task.ranks as usize;
        let blocks_in = |extent| {
            if self.collective.has_blocks() && (self.is_one_buffer || extent == BufferExtent::All) { ranks } else { 1 }
        };
        let input = (self.input, task.input());
        let output = (self.output, task.output());
        // A buffer of one block gives the count, so that it is the longer one that is found wrong.
        let is_output_first = task.input() == BufferExtent::Nothing || task.output() == BufferExtent::Own;
        let ((first, first_extent), (second, second_extent)) =
            if is_output_first { (output, input) } else { (input, output) };
        let count = match blocks_in(first_extent) {
            1 => first.len,
            _ if first.len.is_multiple_of(ranks) => first.len / ranks,
            _ => {
                let Buffer { name, len, .. } = first;
                return Err(invalid(format_args!(
                    "{name} has {len} elements, which {ranks} ranks cannot share equally"
                )));
            }
        };
        let needed = count.saturating_mul(blocks_in(second_extent));
        if second_extent != BufferExtent::Nothing && second.len != needed {
            return Err(self.wrong_length(first, second, needed, ranks));
        }
        Ok(count)
    }

    #[cold]
    fn wrong_length(&self, given: Buffer, wrong: Buffer, needed: usize, ranks: usize) -> Error {
        invalid(format_args!(
            "{} has {} elements, but {} on {ranks} ranks needs {needed} for an {} of {}",
            wrong.name, wrong.len, self.collective, given.name, given.len
        ))
    }

    /// Where the rank's own block starts, and all blocks.
    fn blocks(&mut self, task: Task) -> Result<(usize, Arc<Blocks>)> {
        let rank = task.rank as usize;
        let input_layout = self.input_layout.take();
        let output_layout = self.output_layout.take();
        for layout in input_layout.iter().chain(&output_layout) {
            layout.check(task.ranks as usize)?;
        }
        let sides = [
            (self.input, task.input(), input_layout.as_ref().or(output_layout.as_ref())),
            (self.output, task.output(), output_layout.as_ref().or(input_layout.as_ref())),
        ];
        let mut own_start = 0;
        for (buffer, extent, layout) in sides {
            let layout =
                layout.ok_or_else(|| invalid(format_args!("{}: every rank must give the blocks", self.collective)))?;
            let own = &layout.ranges[rank];
            own_start = own.start;
            match extent {
                BufferExtent::Nothing => {}
                BufferExtent::Own if !self.is_one_buffer => {
                    let Buffer { name, len, .. } = buffer;
                    if len != own.len() {
                        return Err(invalid(format_args!(
                            "{name} has {len} elements, but blocks[{rank}] has {}",
                            own.len()
                        )));
                    }
                }
                BufferExtent::Own | BufferExtent::All => layout.fit(buffer.name, buffer.len, self.is_one_buffer)?,
            }
        }
        let scaled = |layout: Option<Box<Layout>>| layout.map(|layout| layout.scaled(self.lanes)).unwrap_or_default();
        Ok((own_start, Arc::new(Blocks { input: scaled(input_layout), output: scaled(output_layout) })))
    }
}

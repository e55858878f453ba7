//! A call as a value, and the checks that make its slices safe to hand to the runtime as pointers.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use tutti_plan::{BufferExtent, Collective, Task};
use tutti_runtime::{self as runtime, Blocks, Incoming, Meaning, Outgoing, Work};

use crate::element::Arithmetic;
use crate::layout::Layout;
use crate::{Element, Op, Reducible, Result, invalid};

/// A collective, send or receive that has not been made yet. It borrows its buffers for `'a`.
///
/// Each constructor has the name and arguments of a blocking method of [`Communicator`](crate::Communicator). The
/// arguments are checked when the call is made.
#[must_use = "a call does nothing until it is run, grouped or started"]
pub struct Call<'a> {
    pub(crate) kind: Kind,
    buffers: PhantomData<&'a mut [u8]>,
}

// SAFETY: the pointers stand for borrowed slices of elements, which are `Send` and `Sync`.
unsafe impl Send for Call<'_> {}

pub(crate) enum Kind {
    Collective(Shape),
    Message(Work),
}

impl<'a> Call<'a> {
    /// Describes [`Communicator::send`](crate::Communicator::send).
    pub fn send<T: Element>(data: &'a [T], to: usize, tag: u32) -> Self {
        let message = Outgoing {
            data: data.as_ptr().cast(),
            count: data.len(),
            data_type: T::DATA_TYPE,
            meaning: Meaning::NUMBER,
            to,
            tag,
        };
        Self { kind: Kind::Message(Work::Send(message)), buffers: PhantomData }
    }

    /// Describes [`Communicator::receive`](crate::Communicator::receive).
    pub fn receive<T: Element>(data: &'a mut [T], from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Self {
        let count = data.len();
        let from = from.into();
        let tag = tag.into();
        let message = Incoming {
            data: data.as_mut_ptr().cast(),
            count,
            data_type: T::DATA_TYPE,
            meaning: Meaning::NUMBER,
            from,
            tag,
            exact: false,
        };
        Self { kind: Kind::Message(Work::Receive(message)), buffers: PhantomData }
    }

    /// What the runtime of rank `rank` of `ranks` is to do. It touches nothing outside the borrowed slices.
    pub(crate) fn work(self, rank: usize, ranks: usize) -> Result<Work> {
        match self.kind {
            Kind::Collective(shape) => shape.bind(rank, ranks).map(Work::Collective),
            Kind::Message(work) => Ok(work),
        }
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match &self.kind {
            Kind::Collective(shape) => shape.collective.name(),
            Kind::Message(Work::Send(_)) => "send",
            Kind::Message(_) => "receive",
        };
        write!(out, "Call({name})")
    }
}

/// Puts a collective together, while its element type is still known.
pub(crate) struct Builder<'a, T>(Shape, PhantomData<&'a mut [T]>);

impl<'a, T: Reducible> Builder<'a, T> {
    #[inline]
    pub fn apart(collective: Collective, input: &'a [T], output: &'a mut [T]) -> Self {
        let input = Slice { name: "input", len: input.len(), start: input.as_ptr().cast_mut().cast() };
        let output = Slice { name: "output", len: output.len(), start: output.as_mut_ptr().cast() };
        Self::new(collective, input, output, false)
    }

    #[inline]
    pub fn in_place(collective: Collective, data: &'a mut [T]) -> Self {
        let data = Slice { name: "data", len: data.len(), start: data.as_mut_ptr().cast() };
        Self::new(collective, data, data, true)
    }

    /// Without an input the call is in place.
    ///
    /// # Safety
    /// The call must not be run on the host, which cannot reach these buffers.
    pub unsafe fn on_gpu(collective: Collective, input: Option<*mut [T]>, output: *mut [T]) -> Self {
        let slice = |name, buffer: *mut [T]| Slice { name, len: buffer.len(), start: buffer.cast() };
        match input {
            Some(input) => Self::new(collective, slice("input", input), slice("output", output), false),
            None => Self::new(collective, slice("data", output), slice("data", output), true),
        }
    }

    #[inline]
    fn new(collective: Collective, input: Slice, output: Slice, in_place: bool) -> Self {
        let arithmetic = Arithmetic::new(Op::<T>::Sum);
        Self(Shape { collective, arithmetic, root: 0, input, output, in_place, layouts: None }, PhantomData)
    }

    #[inline]
    pub fn op(mut self, op: Op<T>) -> Self {
        self.0.arithmetic = Arithmetic::new(op);
        self
    }

    #[inline]
    pub fn root(mut self, root: usize) -> Self {
        self.0.root = root;
        self
    }

    /// The layouts of the input and the output, as far as the collective's buffers hold all blocks.
    pub fn layouts(mut self, input: Option<Layout>, output: Option<Layout>) -> Self {
        self.0.layouts = Some(Box::new([input, output]));
        self
    }

    #[inline]
    pub fn build(self) -> Call<'a> {
        Call { kind: Kind::Collective(self.0), buffers: PhantomData }
    }
}

/// A slice argument. One that came from a shared borrow is only ever an input, and is not written.
#[derive(Clone, Copy)]
struct Slice {
    name: &'static str,
    start: *mut u8,
    len: usize,
}

/// A collective's arguments.
pub(crate) struct Shape {
    collective: Collective,
    arithmetic: Arithmetic,
    root: usize,
    input: Slice,
    output: Slice,
    /// Input and output are the same slice, which holds all blocks.
    in_place: bool,
    layouts: Option<Box<[Option<Layout>; 2]>>,
}

impl Shape {
    /// Checks the lengths of the buffers that this rank uses. The runtime checks all else.
    #[inline]
    pub fn bind(mut self, rank: usize, ranks: usize) -> Result<runtime::Call> {
        let Self { collective, arithmetic, root, .. } = self;
        let element_size = arithmetic.element_size()?;
        // Which buffers count depends on the root, so a wrong one must not be reported as a wrong length.
        if root >= ranks {
            return Err(invalid(format_args!("root is {root}, but there are only {ranks} ranks")));
        }
        let task = Task { collective, ranks: ranks as u32, rank: rank as u32, root: root as u32 };
        let holdings = [task.input(), task.output()];
        let (count, own_start, blocks) = match self.layouts.take() {
            None => self.count(holdings, ranks).map(|count| (count, rank * count, None))?,
            Some(layouts) => self.blocks(*layouts, holdings, rank, ranks).map(|(own, all)| (0, own, Some(all)))?,
        };
        let pointer = |slice: Slice, holding| match holding {
            BufferExtent::Nothing => std::ptr::null_mut(),
            BufferExtent::Own if self.in_place => slice.start.wrapping_add(own_start * element_size),
            BufferExtent::Own | BufferExtent::All => slice.start,
        };
        let input = pointer(self.input, holdings[0]).cast_const();
        let output = pointer(self.output, holdings[1]);
        let Arithmetic { data_type, operation, scale, .. } = arithmetic;
        Ok(runtime::Call {
            collective,
            data_type,
            meaning: Meaning::NUMBER,
            operation,
            scale,
            root,
            count,
            input,
            output,
            blocks,
        })
    }

    /// The elements in the vector, or in one rank's block.
    #[inline]
    fn count(&self, holdings: [BufferExtent; 2], ranks: usize) -> Result<usize> {
        let blocks = |holding| {
            if self.collective.has_blocks() && (self.in_place || holding == BufferExtent::All) { ranks } else { 1 }
        };
        let [input, output] = [(self.input, holdings[0]), (self.output, holdings[1])];
        // A buffer of one block gives the count, so that it is the longer one that is found wrong.
        let ((first, held), (second, also_held)) = match holdings {
            [BufferExtent::Nothing, _] | [_, BufferExtent::Own] => (output, input),
            _ => (input, output),
        };
        let count = match blocks(held) {
            1 => first.len,
            _ if first.len.is_multiple_of(ranks) => first.len / ranks,
            _ => {
                let Slice { name, len, .. } = first;
                return Err(invalid(format_args!(
                    "{name} has {len} elements, which {ranks} ranks cannot share equally"
                )));
            }
        };
        let needed = count.saturating_mul(blocks(also_held));
        if also_held != BufferExtent::Nothing && second.len != needed {
            return Err(self.wrong_length(first, second, needed, ranks));
        }
        Ok(count)
    }

    #[cold]
    fn wrong_length(&self, given: Slice, wrong: Slice, needed: usize, ranks: usize) -> crate::Error {
        invalid(format_args!(
            "{} has {} elements, but {} on {ranks} ranks needs {needed} for an {} of {}",
            wrong.name, wrong.len, self.collective, given.name, given.len
        ))
    }

    /// Where the rank's own block starts, and all blocks.
    fn blocks(
        &self,
        layouts: [Option<Layout>; 2],
        holdings: [BufferExtent; 2],
        rank: usize,
        ranks: usize,
    ) -> Result<(usize, Arc<Blocks>)> {
        layouts.iter().flatten().try_for_each(|layout| layout.check(ranks))?;
        let mut own_start = 0;
        for (side, slice) in [self.input, self.output].into_iter().enumerate() {
            let layout = layouts[side].as_ref().or(layouts[1 - side].as_ref()).expect("every form with counts has one");
            let own = &layout.ranges[rank];
            own_start = own.start;
            match holdings[side] {
                BufferExtent::Nothing => {}
                BufferExtent::Own if !self.in_place => {
                    if slice.len != own.len() {
                        let Slice { name, len, .. } = slice;
                        let needed = own.len();
                        return Err(invalid(format_args!(
                            "{name} has {len} elements, but blocks[{rank}] has {needed}"
                        )));
                    }
                }
                BufferExtent::Own | BufferExtent::All => layout.fit(slice.name, slice.len, self.in_place)?,
            }
        }
        let [input, output] = layouts.map(|layout| layout.map(|layout| layout.ranges).unwrap_or_default());
        Ok((own_start, Arc::new(Blocks { input, output })))
    }
}

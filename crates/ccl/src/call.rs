//! A call as a value, with its element type erased.

use std::fmt;
use std::marker::PhantomData;

use tutti_core::{Arguments, Buffer, Collective, Incoming, Layout, Meaning, Outgoing, Work};

use crate::element::Arithmetic;
use crate::{Element, Op, Reducible, Result};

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

impl Kind {
    /// What this rank is to do. It touches nothing outside the buffers that the call was given.
    pub fn bind(self, comm: &tutti_core::Communicator) -> Result<Work> {
        match self {
            Self::Collective(shape) => shape.bind(comm).map(Work::Collective),
            Self::Message(work) => Ok(work),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Collective(shape) => shape.collective.name(),
            Self::Message(Work::Send(_)) => "send",
            Self::Message(_) => "receive",
        }
    }
}

impl<'a> Call<'a> {
    /// Describes [`Communicator::send`](crate::Communicator::send).
    pub fn send<T: Element>(data: &'a [T], to: usize, tag: u32) -> Self {
        let message = Outgoing::new(data.as_ptr(), data.len(), T::DATA_TYPE, to, tag);
        Self { kind: Kind::Message(Work::Send(message)), buffers: PhantomData }
    }

    /// Describes [`Communicator::receive`](crate::Communicator::receive).
    pub fn receive<T: Element>(data: &'a mut [T], from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Self {
        let message = Incoming::new(data.as_mut_ptr(), data.len(), T::DATA_TYPE, from.into(), tag.into());
        Self { kind: Kind::Message(Work::Receive(message)), buffers: PhantomData }
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Call({})", self.kind.name())
    }
}

/// Puts a collective together, while its element type is still known.
pub(crate) struct Builder<'a, T>(Shape, PhantomData<&'a mut [T]>);

impl<'a, T: Reducible> Builder<'a, T> {
    #[inline]
    pub fn apart(collective: Collective, input: &'a [T], output: &'a mut [T]) -> Self {
        Self::from_raw(collective, Some(std::ptr::from_ref(input).cast_mut()), output)
    }

    #[inline]
    pub fn in_place(collective: Collective, data: &'a mut [T]) -> Self {
        Self::from_raw(collective, None, data)
    }

    /// Without an input the call is in place. Only borrowed slices may become a [`Call`].
    #[inline]
    pub fn from_raw(collective: Collective, input: Option<*mut [T]>, output: *mut [T]) -> Self {
        let buffer = |name, slice: *mut [T]| Buffer { name, len: slice.len(), start: slice.cast() };
        let shape = Shape {
            collective,
            arithmetic: Arithmetic::new(Op::<T>::Sum),
            root: 0,
            input: input.map_or(buffer("data", output), |input| buffer("input", input)),
            output: buffer(if input.is_some() { "output" } else { "data" }, output),
            is_one_buffer: input.is_none(),
            input_layout: None,
            output_layout: None,
        };
        Self(shape, PhantomData)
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
        self.0.input_layout = input.map(Box::new);
        self.0.output_layout = output.map(Box::new);
        self
    }

    #[inline]
    pub fn into_kind(self) -> Kind {
        Kind::Collective(self.0)
    }

    #[inline]
    pub fn build(self) -> Call<'a> {
        Call { kind: self.into_kind(), buffers: PhantomData }
    }
}

impl Builder<'_, u8> {
    #[inline]
    pub fn barrier() -> Self {
        Self::apart(Collective::Barrier, &[], &mut [])
    }
}

/// A collective's arguments.
pub(crate) struct Shape {
    collective: Collective,
    arithmetic: Arithmetic,
    root: usize,
    input: Buffer,
    output: Buffer,
    is_one_buffer: bool,
    input_layout: Option<Box<Layout>>,
    output_layout: Option<Box<Layout>>,
}

impl Shape {
    /// Checks the lengths of the buffers that this rank uses.
    #[inline]
    pub fn bind(self, comm: &tutti_core::Communicator) -> Result<tutti_core::Call> {
        let Self { collective, arithmetic, root, input, output, is_one_buffer, input_layout, output_layout } = self;
        let arguments = Arguments {
            collective,
            data_type: arithmetic.data_type,
            meaning: Meaning::NUMBER,
            lanes: 1,
            element_bytes: arithmetic.element_size()?,
            operation: arithmetic.operation,
            scale: arithmetic.scale,
            root,
            input,
            output,
            is_one_buffer,
            input_layout,
            output_layout,
        };
        arguments.bind(comm.rank(), comm.size())
    }
}

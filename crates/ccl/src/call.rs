//! A call as a value, with its element type erased.

use std::fmt;
use std::marker::PhantomData;

use tutti_core::{Arguments, Buffer, Collective, Incoming, Layout, Meaning, Outgoing, WireFormat, Work};

use crate::element::Arithmetic;
use crate::{Element, Error, ErrorKind, Op, Reducible, Result};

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

/// How a collective's floats travel between hosts. See [`Call::compressed`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Compression<'a> {
    /// In fewer bytes, with the result of the plain call.
    Lossless,
    /// As a byte each, with a scale for each 32. Each value is quantised at most twice.
    Int8,
    /// The same for an allreduce, with error feedback. The residual has an element for each of the call's, and starts
    /// as zeros. It keeps what this rank's quantisations have lost, and the next call with it makes up for that.
    Int8WithResidual(&'a mut [f32]),
}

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

    /// The same collective, compressed between hosts. All ranks must ask for the same.
    ///
    /// ```
    /// use tutti_ccl::{Call, Compression, Op, Settings};
    ///
    /// tutti_ccl::threads(2, &Settings::load()?, |comm| {
    ///     let mut gradients = vec![0.5_f32; 4096];
    ///     comm.run(Call::allreduce_in_place(&mut gradients, Op::Sum).compressed(Compression::Int8)?)?;
    ///     assert!(gradients.iter().all(|sum| (sum - 1.0).abs() < 0.01));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If it is a send or a receive.
    pub fn compressed(mut self, compression: Compression<'a>) -> Result<Self> {
        let Kind::Collective(shape) = &mut self.kind else {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("{}: only collectives can be compressed", self.kind.name()),
            ));
        };
        (shape.compression, shape.residual) = match compression {
            Compression::Lossless => (WireFormat::Lossless, None),
            Compression::Int8 => (WireFormat::Int8, None),
            Compression::Int8WithResidual(residual) => (
                WireFormat::Int8,
                Some(Buffer { name: "residual", start: residual.as_mut_ptr().cast(), len: residual.len() }),
            ),
        };
        Ok(self)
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
            compression: WireFormat::Plain,
            residual: None,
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
    compression: WireFormat,
    residual: Option<Buffer>,
}

impl Shape {
    /// Checks the lengths of the buffers that this rank uses.
    #[inline]
    pub fn bind(self, comm: &tutti_core::Communicator) -> Result<tutti_core::Call> {
        let Self { collective, arithmetic, root, input, output, is_one_buffer, input_layout, output_layout, .. } = self;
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
            compression: self.compression,
            residual: self.residual,
        };
        arguments.bind(comm.rank(), comm.size())
    }
}

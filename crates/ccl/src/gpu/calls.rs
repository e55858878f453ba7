//! The calls that a GPU can queue.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use tutti_core::Collective::{self, *};
use tutti_core::{Incoming, Layout, Outgoing, Queued, Work};

use super::{Gpu, GpuBuffer, Queue};
use crate::call::{self, Kind};
use crate::collectives::for_each_collective;
use crate::layout::layout;
use crate::{Block, Element, Op, Result, invalid};

/// A call on GPU buffers that has not been queued yet, for [`Gpu::group`]. It borrows its buffers for `'a`.
///
/// Each constructor has the name and arguments of a method of [`Gpu`].
#[must_use = "a call does nothing until it is queued"]
pub struct GpuCall<'a> {
    kind: Kind,
    /// Each buffer's name, and the GPU that it belongs to.
    owners: Vec<(&'static str, &'a Arc<Queue>)>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> GpuCall<'a> {
    /// Describes [`Gpu::send`].
    pub fn send<T: Element>(data: &'a GpuBuffer<T>, to: usize) -> Self {
        let message = Outgoing::new(data.as_ptr(), data.len(), T::DATA_TYPE, to, 0);
        Self::message(Work::Send(message), "the buffer to send", data)
    }

    /// Describes [`Gpu::receive`].
    pub fn receive<T: Element>(data: &'a mut GpuBuffer<T>, from: usize) -> Self {
        let message = Incoming::exactly(data.as_ptr(), data.len(), T::DATA_TYPE, from, 0);
        Self::message(Work::Receive(message), "the buffer to receive", data)
    }

    fn message<T: Element>(work: Work, name: &'static str, data: &'a GpuBuffer<T>) -> Self {
        Self { kind: Kind::Message(work), owners: vec![(name, data.queue())], buffers: PhantomData }
    }
}

impl fmt::Debug for GpuCall<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "GpuCall({})", self.kind.name())
    }
}

impl Gpu {
    /// Queues several calls as one launch, or none if an argument is wrong. The collectives run in their order, and
    /// then all messages together.
    pub fn group<'a>(&self, calls: impl IntoIterator<Item = GpuCall<'a>>) -> Result<()> {
        let Queue { comm, stream, .. } = &*self.0;
        let bind = |call: GpuCall| {
            if let Some((name, _)) = call.owners.iter().find(|(_, owner)| !Arc::ptr_eq(owner, &self.0)) {
                return Err(invalid(format_args!("{name} was made by another Gpu")));
            }
            call.kind.bind(comm).map(Queued::from)
        };
        let work = calls.into_iter().map(bind).collect::<Result<Vec<_>>>()?;
        // SAFETY: the buffers are this GPU's. Their memory is used only in the order of this stream, and is not freed
        // before that is idle.
        unsafe { comm.enqueue(&work, &[**stream]) }
    }

    /// Sends `data` to another rank, whose buffer has the same type and length. Later calls may wait until it is being
    /// received, so ranks that exchange use [`Self::sendrecv`] or [`Self::group`].
    pub fn send<T: Element>(&self, data: &GpuBuffer<T>, to: usize) -> Result<()> {
        self.group([GpuCall::send(data, to)])
    }

    /// Receives what another rank sends.
    pub fn receive<T: Element>(&self, data: &mut GpuBuffer<T>, from: usize) -> Result<()> {
        self.group([GpuCall::receive(data, from)])
    }

    /// Sends `input` while it receives `output`.
    pub fn sendrecv<T: Element>(
        &self,
        input: &GpuBuffer<T>,
        to: usize,
        output: &mut GpuBuffer<T>,
        from: usize,
    ) -> Result<()> {
        self.group([GpuCall::send(input, to), GpuCall::receive(output, from)])
    }
}

/// Puts a collective on GPU buffers together.
struct Builder<'a, T> {
    call: call::Builder<'a, T>,
    owners: Vec<(&'static str, &'a Arc<Queue>)>,
}

impl<'a, T: Element> Builder<'a, T> {
    fn apart(collective: Collective, input: &'a GpuBuffer<T>, output: &'a mut GpuBuffer<T>) -> Self {
        let call = call::Builder::from_raw(collective, Some(input.as_raw_slice()), output.as_raw_slice());
        Self { call, owners: vec![("input", input.queue()), ("output", output.queue())] }
    }

    fn in_place(collective: Collective, data: &'a mut GpuBuffer<T>) -> Self {
        Self {
            call: call::Builder::from_raw(collective, None, data.as_raw_slice()),
            owners: vec![("data", data.queue())],
        }
    }

    fn op(self, op: Op<T>) -> Self {
        Self { call: self.call.op(op), ..self }
    }

    fn root(self, root: usize) -> Self {
        Self { call: self.call.root(root), ..self }
    }

    fn layouts(self, input: Option<Layout>, output: Option<Layout>) -> Self {
        Self { call: self.call.layouts(input, output), ..self }
    }

    fn build(self) -> GpuCall<'a> {
        GpuCall { kind: self.call.into_kind(), owners: self.owners, buffers: PhantomData }
    }
}

impl Builder<'_, u8> {
    fn barrier() -> Self {
        Self { call: call::Builder::barrier(), owners: Vec::new() }
    }
}

/// What holds a collective's elements.
type Data<T> = GpuBuffer<T>;

macro_rules! on_gpu {
    ($(
        $(#[$doc:meta])+
        fn $name:ident<$a:lifetime $(, $t:ident: $bound:ident)?>($($argument:ident: $type:ty),*) = $builder:expr;
    )+) => {
        #[allow(clippy::needless_lifetimes, clippy::extra_unused_lifetimes, reason = "the constructors need them")]
        impl Gpu {$(
            #[doc = concat!("Queues [`", stringify!($name), "`](crate::Communicator::", stringify!($name), ").")]
            pub fn $name<$a $(, $t: Element)?>(&self $(, $argument: $type)*) -> Result<()> {
                self.group([GpuCall::$name($($argument),*)])
            }
        )+}

        impl<'a> GpuCall<'a> {$(
            #[doc = concat!("Describes [`Gpu::", stringify!($name), "`].")]
            pub fn $name$(<$t: Element>)?($($argument: $type),*) -> Self {
                $builder.build()
            }
        )+}
    };
}

for_each_collective!(on_gpu);

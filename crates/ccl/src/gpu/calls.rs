//! The calls that a GPU can queue.

use tutti_plan::Collective::{self, *};
use tutti_runtime::{Incoming, Meaning, Outgoing, Work};

use super::{Gpu, GpuBuffer};
use crate::call::Builder;
use crate::{Element, Op, Result};

/// Each collective has the meaning, and the lengths, of the [`Communicator`](crate::Communicator) method of its name.
impl Gpu {
    /// Gives every rank the reduction of all inputs.
    pub fn allreduce<T: Element>(&self, input: &GpuBuffer<T>, output: &mut GpuBuffer<T>, op: Op<T>) -> Result<()> {
        self.collective(Allreduce, Some(input), output, op, 0)
    }

    /// Replaces `data` on every rank with the reduction of all ranks' `data`.
    pub fn allreduce_in_place<T: Element>(&self, data: &mut GpuBuffer<T>, op: Op<T>) -> Result<()> {
        self.collective(Allreduce, None, data, op, 0)
    }

    /// Gives `root` the reduction of all inputs.
    pub fn reduce<T: Element>(
        &self,
        input: &GpuBuffer<T>,
        output: &mut GpuBuffer<T>,
        op: Op<T>,
        root: usize,
    ) -> Result<()> {
        self.collective(Reduce, Some(input), output, op, root)
    }

    /// Replaces `data` on every rank with that of `root`.
    pub fn broadcast_in_place<T: Element>(&self, data: &mut GpuBuffer<T>, root: usize) -> Result<()> {
        self.collective(Broadcast, None, data, Op::Sum, root)
    }

    /// Gives every rank all inputs, in rank order.
    pub fn allgather<T: Element>(&self, input: &GpuBuffer<T>, output: &mut GpuBuffer<T>) -> Result<()> {
        self.collective(Allgather, Some(input), output, Op::Sum, 0)
    }

    /// Gives each rank its block of the reduction of all inputs.
    pub fn reduce_scatter<T: Element>(&self, input: &GpuBuffer<T>, output: &mut GpuBuffer<T>, op: Op<T>) -> Result<()> {
        self.collective(ReduceScatter, Some(input), output, op, 0)
    }

    /// Gives each rank its block of every input.
    pub fn alltoall<T: Element>(&self, input: &GpuBuffer<T>, output: &mut GpuBuffer<T>) -> Result<()> {
        self.collective(Alltoall, Some(input), output, Op::Sum, 0)
    }

    /// Gives `root` all inputs, in rank order.
    pub fn gather<T: Element>(&self, input: &GpuBuffer<T>, output: &mut GpuBuffer<T>, root: usize) -> Result<()> {
        self.collective(Gather, Some(input), output, Op::Sum, root)
    }

    /// Gives each rank its block of the input of `root`.
    pub fn scatter<T: Element>(&self, input: &GpuBuffer<T>, output: &mut GpuBuffer<T>, root: usize) -> Result<()> {
        self.collective(Scatter, Some(input), output, Op::Sum, root)
    }

    /// Sends `data` to another rank, whose buffer has the same type and length. Later calls may wait until it is being
    /// received, so ranks that exchange use [`Self::sendrecv`].
    pub fn send<T: Element>(&self, data: &GpuBuffer<T>, to: usize) -> Result<()> {
        // SAFETY: the buffer is this GPU's.
        unsafe { self.queue([self.outgoing(data, to)?]) }
    }

    /// Receives what another rank sends.
    pub fn receive<T: Element>(&self, data: &mut GpuBuffer<T>, from: usize) -> Result<()> {
        // SAFETY: the buffer is this GPU's.
        unsafe { self.queue([self.incoming(data, from)?]) }
    }

    /// Sends `input` while it receives `output`.
    pub fn sendrecv<T: Element>(
        &self,
        input: &GpuBuffer<T>,
        to: usize,
        output: &mut GpuBuffer<T>,
        from: usize,
    ) -> Result<()> {
        // SAFETY: the buffers are this GPU's.
        unsafe { self.queue([self.outgoing(input, to)?, self.incoming(output, from)?]) }
    }

    fn outgoing<T: Element>(&self, data: &GpuBuffer<T>, to: usize) -> Result<Work> {
        let data = data.on(self, "the buffer to send")?;
        Ok(Work::Send(Outgoing {
            data: data.cast(),
            count: data.len(),
            data_type: T::DATA_TYPE,
            meaning: Meaning::NUMBER,
            to,
            tag: 0,
        }))
    }

    fn incoming<T: Element>(&self, data: &mut GpuBuffer<T>, from: usize) -> Result<Work> {
        let data = data.on(self, "the buffer to receive")?;
        let from = Some(from);
        Ok(Work::Receive(Incoming {
            data: data.cast(),
            count: data.len(),
            data_type: T::DATA_TYPE,
            meaning: Meaning::NUMBER,
            from,
            tag: Some(0),
            exact: true,
        }))
    }

    /// Without an input the call is in place.
    fn collective<T: Element>(
        &self,
        collective: Collective,
        input: Option<&GpuBuffer<T>>,
        output: &mut GpuBuffer<T>,
        op: Op<T>,
        root: usize,
    ) -> Result<()> {
        let input = input.map(|input| input.on(self, "input")).transpose()?;
        let output = output.on(self, if input.is_some() { "output" } else { "data" })?;
        // SAFETY: the call is only checked and queued here, and its buffers are this GPU's.
        unsafe { self.queue([self.0.comm.work(Builder::on_gpu(collective, input, output).op(op).root(root).build())?]) }
    }
}

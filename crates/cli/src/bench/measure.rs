//! Checks and times one case on this rank.

use std::sync::Arc;
use std::time::Instant;

use tutti_reduce::{DataType, Operation};
use tutti_runtime::{Blocks, Call, Communicator, Drive, Incoming, Meaning, Outgoing, Work, wait_all};

use super::Arguments;
use super::case::{Case, Pattern};
use super::gpu::{Baselines, GpuMemory};
use super::memory::Memory;
use super::values::{self, Values};
use crate::Result;

/// What all ranks found for one case.
pub struct Row {
    pub case: Case,
    pub algorithm: Option<String>,
    pub iterations: u32,
    pub apart: Figures,
    pub in_place: Option<Figures>,
    /// On a GPU, as rank 0 alone found them.
    pub baselines: Option<Baselines>,
}

#[derive(Clone, Copy)]
pub struct Figures {
    /// The mean over calls and ranks.
    pub time_us: f64,
    /// On a GPU, the same with a wait after each call.
    pub synchronized_us: Option<f64>,
    /// Wrong elements on all ranks, if any results were checked.
    pub wrong: Option<u64>,
}

impl Row {
    pub fn wrong(&self) -> u64 {
        [Some(self.apart), self.in_place].iter().flatten().filter_map(|figures| figures.wrong).sum()
    }
}

pub struct Bench<'a> {
    comm: &'a Communicator,
    arguments: &'a Arguments,
    /// Each has room for the larger buffer of any case. A call in place uses only the second.
    buffers: [Memory; 2],
    /// Has twins of the buffers, which the calls then use. The data is made and checked on the host.
    card: Option<GpuMemory>,
    /// Checked calls so far, so that none can pass on the results of another.
    checks: u64,
}

/// A case bound to buffers.
enum Bound {
    Collective(Call),
    SendRecv(Outgoing, Incoming),
}

impl<'a> Bench<'a> {
    pub fn new(comm: &'a Communicator, arguments: &'a Arguments, cases: &[Case]) -> Result<Self> {
        let bytes = cases.iter().map(|case| case.extent(comm.rank()) * case.element_size()).max().unwrap_or(0);
        let allocate = || Memory::new(bytes, arguments.library_buffers);
        let buffers = [allocate()?, allocate()?];
        let card = arguments.is_cuda().then(|| GpuMemory::new(comm, bytes)).transpose()?;
        Ok(Self { comm, arguments, buffers, card, checks: 0 })
    }

    /// `case` is one of those that the buffers were made for.
    pub fn measure(&mut self, case: &Case) -> Result<Row> {
        // About 32 MiB for each figure keeps small sizes steady and a whole table quick.
        let iterations = self.arguments.iters.unwrap_or(((32 << 20) / case.bytes().max(1)).clamp(20, 1000) as u32);
        let algorithm = match (self.bind(case, false), &self.card) {
            (Bound::Collective(call), Some(card)) => Some(card.engine.algorithm(&call)?),
            (Bound::Collective(call), None) => Some(self.comm.algorithm(&call)?),
            (Bound::SendRecv(..), _) => None,
        };
        let apart = self.figures(case, false, iterations)?;
        let in_place = case.pattern.works_in_place().then(|| self.figures(case, true, iterations)).transpose()?;
        // The other ranks have nothing queued, and next wait on the host for this one.
        let alone = self.card.as_ref().filter(|_| self.comm.rank() == 0);
        // SAFETY: the buffers have room for the case.
        let baselines = alone
            .map(|card| unsafe { card.baselines(self.extent(case), iterations, self.comm.settings()) })
            .transpose()?;
        Ok(Row { case: *case, algorithm, iterations, apart, in_place, baselines })
    }

    /// The bytes of this rank's larger buffer.
    fn extent(&self, case: &Case) -> usize {
        case.extent(self.comm.rank()) * case.element_size()
    }

    /// The sum of `value` over all ranks, which none gets before all have given theirs.
    pub fn total(&self, mut value: f64) -> Result<f64> {
        let call = Call::allreduce(DataType::F64, Operation::Sum, std::slice::from_mut(&mut value));
        // SAFETY: the buffer is one f64, which outlives the call.
        unsafe { self.comm.run(&call) }?;
        Ok(value)
    }

    fn figures(&mut self, case: &Case, in_place: bool, iterations: u32) -> Result<Figures> {
        let checks = if case.pattern.has_data() { self.arguments.check } else { 0 };
        let wrong = (0..checks).map(|_| self.check(case, in_place)).sum::<Result<usize>>()?;
        self.repeat(case, in_place, self.arguments.warmup_iters.unwrap_or(iterations / 2), false)?;
        let on_gpu = self.card.is_some();
        let mut time = |waits| -> Result<f64> {
            self.total(0.0)?;
            let seconds = self.repeat(case, in_place, iterations, waits)?;
            Ok(self.total(seconds)? * 1e6 / f64::from(iterations) / case.ranks as f64)
        };
        let time_us = time(false)?;
        let synchronized_us = on_gpu.then(|| time(true)).transpose()?;
        let wrong = self.total(wrong as f64)? as u64;
        Ok(Figures { time_us, synchronized_us, wrong: (checks > 0).then_some(wrong) })
    }

    /// Makes one call on fresh data, and counts this rank's wrong elements.
    fn check(&mut self, case: &Case, in_place: bool) -> Result<usize> {
        self.checks += 1;
        let rank = self.comm.rank();
        let values = Values { case: *case, seed: self.checks, spans_hosts: self.comm.spans_hosts() };
        let bytes = self.extent(case);
        self.buffers[1].bytes()[..bytes].fill(0xa5);
        values.fill(self.side(case, in_place, 0), &case.input(rank));
        if let Some(card) = &self.card {
            for (host, device) in self.buffers.iter_mut().zip(card.pointers()) {
                // SAFETY: both have room for the case.
                unsafe { card.copy(device, host.bytes().as_ptr(), bytes) }?;
            }
            // A copy may wait for a kernel of another rank on this GPU, which must not be waiting for this rank.
            self.total(0.0)?;
        }
        self.repeat(case, in_place, 1, false)?;
        if let Some(card) = &self.card {
            // SAFETY: both have room for the case.
            unsafe { card.copy(self.buffers[1].bytes().as_mut_ptr(), card.pointers()[1], bytes) }?;
            self.total(0.0)?;
        }
        let output = self.side(case, in_place, 1);
        Ok(case.output(rank).iter().map(|piece| values.count_wrong(output, piece)).sum())
    }

    /// The memory from the start of the input (side 0) or of the output (side 1).
    fn side(&mut self, case: &Case, in_place: bool, side: usize) -> &mut [u8] {
        if !in_place {
            return self.buffers[side].bytes();
        }
        &mut self.buffers[1].bytes()[case.starts_in_place(self.comm.rank())[side] * case.element_size()..]
    }

    fn bind(&mut self, case: &Case, in_place: bool) -> Bound {
        let &Case { data_type, operation, root, ranks, count, .. } = case;
        let rank = self.comm.rank();
        let on_host = self.buffers.each_mut().map(|buffer| buffer.bytes().as_mut_ptr());
        let [input, output] = match self.card.as_ref().map_or(on_host, GpuMemory::pointers) {
            [_, data] if in_place => {
                case.starts_in_place(rank).map(|start| data.wrapping_add(start * case.element_size()))
            }
            apart => apart,
        };
        let Pattern::Collective(collective) = case.pattern else {
            let from = Some((rank + ranks - 1) % ranks);
            return Bound::SendRecv(
                Outgoing { data: input, count, data_type, meaning: Meaning::NUMBER, to: (rank + 1) % ranks, tag: 0 },
                Incoming { data: output, count, data_type, meaning: Meaning::NUMBER, from, tag: Some(0), exact: true },
            );
        };
        let scale = if operation == Operation::PremulSum { values::scale(data_type, rank) } else { 0 };
        let blocks = collective.has_counts().then(|| {
            let unless = |one_block| if one_block { Vec::new() } else { case.blocks(rank) };
            Arc::new(Blocks { input: unless(case.gathers()), output: unless(case.scatters()) })
        });
        let count = if blocks.is_some() { 0 } else { count };
        Bound::Collective(Call {
            has_private_counts: false,
            compression: tutti_runtime::WireFormat::Plain,
            residual: std::ptr::null_mut(),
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

    /// Makes the call `times` times back to back, and returns the seconds that took. On a GPU it `waits` for each.
    fn repeat(&mut self, case: &Case, in_place: bool, times: u32, waits: bool) -> Result<f64> {
        let bound = self.bind(case, in_place);
        if let Some(card) = &self.card {
            let works = match bound {
                Bound::Collective(call) => vec![Work::Collective(call).into()],
                Bound::SendRecv(send, receive) => vec![Work::Send(send).into(), Work::Receive(receive).into()],
            };
            // SAFETY: the buffers have room for the case.
            return unsafe { card.run(&works, times, waits) };
        }
        let start = Instant::now();
        for _ in 0..times {
            // SAFETY: the buffers have room for the case and stay borrowed. Work is waited for, unless starting some
            // fails the communicator, which then touches nothing.
            unsafe {
                match bound {
                    Bound::Collective(ref call) => self.comm.run(call)?,
                    Bound::SendRecv(send, receive) => wait_all(&[
                        self.comm.start(Work::Send(send), Drive::Caller)?,
                        self.comm.start(Work::Receive(receive), Drive::Caller)?,
                    ])?,
                }
            }
        }
        Ok(start.elapsed().as_secs_f64())
    }
}

//! One rank of a comparison. Both libraries run in the same process, on the same core and buffers, and take turns.

use std::ffi::c_int;
use std::path::Path;
use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};
use tutti_plan::Collective;
use tutti_plan::segments::Blocks;
use tutti_reduce::{DataType, Operation};
use tutti_runtime::{Call, Communicator, Incoming, Outgoing, Settings, UniqueId, Work};
use tutti_topology::{IdSet, affinity};

use super::mpi::{Function, Mpi};
use super::report::{Cell, Outcome, median, name};
use crate::Result;
use crate::bench::case::{Case, Pattern};
use crate::bench::memory::Memory;
use crate::bench::values::Values;

/// A turn lasts about this long, within these numbers of calls.
const TURN_US: f64 = 30e3;
const CALLS: std::ops::RangeInclusive<usize> = 7..=1000;

#[derive(Clone, Copy)]
enum Side {
    Tutti,
    Mpi(Function),
}

/// One case's arguments on this rank, for both libraries.
struct Timed {
    /// The input and the output.
    ends: [*mut u8; 2],
    count: c_int,
    counts: Vec<c_int>,
    starts: Vec<c_int>,
    /// Tutti's calls, in order.
    work: Vec<Work>,
}

impl Timed {
    fn new(case: &Case, rank: usize, [input, output]: [*mut u8; 2]) -> Self {
        let &Case { data_type, operation, ranks, count, .. } = case;
        let blocks = case.blocks(rank);
        let work = match case.pattern {
            Pattern::Collective(collective) if collective.has_counts() => {
                let unless = |is_one_block| if is_one_block { Vec::new() } else { blocks.clone() };
                let blocks = Some(Arc::new(Blocks { input: unless(case.gathers()), output: unless(case.scatters()) }));
                vec![Work::Collective(Call {
                    blocks,
                    ..Call::new(collective, data_type, operation, 0).between(input, output)
                })]
            }
            Pattern::Collective(collective) => {
                vec![Work::Collective(Call::new(collective, data_type, operation, count).between(input, output))]
            }
            Pattern::SendRecv => {
                let send = Work::Send(Outgoing::new(input, count, data_type, (rank + 1) % ranks, 0));
                let receive = Work::Receive(Incoming::exactly(output, count, data_type, (rank + ranks - 1) % ranks, 0));
                if rank == 0 { vec![send, receive] } else { vec![receive, send] }
            }
        };
        let (counts, starts) = blocks.iter().map(|block| (block.len() as c_int, block.start as c_int)).unzip();
        Self { ends: [input, output], count: count as c_int, counts, starts, work }
    }
}

struct AbRun {
    mpi: Mpi,
    comm: Communicator,
    buffers: [Memory; 2],
    is_crowded: bool,
    checks: u64,
}

/// Returns the times on rank 0. Each rank takes its own entry of `cpus`, unless there are none.
pub fn take_part(library: &Path, ranks: u32, cpus: &[u32], cases: &[Case], rounds: u32) -> Result<Option<Outcome>> {
    let mpi = Mpi::start(library)?;
    if mpi.size != ranks as usize {
        let size = mpi.size;
        return Err(format!("MPI has {size} ranks and not {ranks}; are mpicc and mpiexec of the same MPI?").into());
    }
    if let Some(&cpu) = cpus.get(mpi.rank) {
        affinity::Mask::new(&IdSet::from_iter([cpu])).apply()?;
    }
    let settings = Settings::load()?;
    let mut id = if mpi.rank == 0 { UniqueId::generate(&settings)?.to_bytes() } else { [0; 128] };
    mpi.share(&mut id)?;
    let comm = Communicator::join(&UniqueId::from_bytes(id)?, mpi.rank, mpi.size, &settings)?;

    let bytes = cases.iter().map(|case| case.extent(mpi.rank) * case.element_size()).fold(size_of::<f32>(), usize::max);
    let buffers = [Memory::new(bytes, false)?, Memory::new(bytes, false)?];
    let mut ab_run = AbRun { mpi, comm, buffers, is_crowded: cpus.is_empty(), checks: 0 };
    let cells = cases.iter().map(|case| ab_run.cell(case, rounds)).collect::<Result<_>>()?;
    let outcome = (ab_run.mpi.rank == 0).then(|| Outcome { mpi: ab_run.mpi.version.clone(), cells });
    ab_run.mpi.stop()?;
    Ok(outcome)
}

/// Microseconds on the clock that a host's processes share.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

impl AbRun {
    fn cell(&mut self, case: &Case, rounds: u32) -> Result<Cell> {
        let sides = [Side::Tutti, Side::Mpi(self.mpi.function(name(case.pattern))?)];
        // MPI's broadcast has one buffer, so Tutti's gets the same.
        let output = usize::from(case.pattern != Pattern::Collective(Collective::Broadcast));
        let ends = [0, output].map(|at| self.buffers[at].bytes().as_mut_ptr());
        let call = Timed::new(case, self.mpi.rank, ends);
        let mut times = [Vec::new(), Vec::new()];
        // Round 0 warms up.
        for round in 0..=rounds {
            for (side, times) in sides.into_iter().zip(&mut times) {
                let time = self.turn(side, case, &call)?;
                times.extend((round > 0).then_some(time));
            }
        }
        sides.into_iter().try_for_each(|side| self.check(side, case, &call, output))?;
        let [tutti, mpi] = times;
        Ok(Cell::new(case.pattern, case.bytes(), &tutti, &mpi))
    }

    fn run(&self, side: Side, timed: &Timed) -> Result<()> {
        let Timed { ends: [input, output], count, counts, starts, work } = timed;
        // SAFETY: the buffers have room for every case, and the size limit keeps counts within an int.
        unsafe {
            match (side, &work[..]) {
                (Side::Mpi(function), _) => function(*input, *output, *count, counts.as_ptr(), starts.as_ptr()),
                (Side::Tutti, [Work::Collective(call)]) => self.comm.run(call)?,
                (Side::Tutti, messages) => messages.iter().try_for_each(|it| self.comm.run_message(it).map(drop))?,
            }
        }
        Ok(())
    }

    /// The largest of each value over all ranks. Each side does this itself, which also lets it finish its sends.
    fn largest(&self, side: Side, mut values: [f64; 2]) -> Result<[f64; 2]> {
        if let Side::Mpi(_) = side {
            self.mpi.largest(&mut values);
        } else {
            // SAFETY: the buffer has the call's size.
            unsafe { self.comm.run(&Call::allreduce(DataType::F64, Operation::Max, &mut values)) }?;
        }
        Ok(values)
    }

    /// The slowest rank's median time of a call.
    fn turn(&mut self, side: Side, case: &Case, call: &Timed) -> Result<f64> {
        // A barrier may let one rank go first. So ranks agree on an instant instead, which all must learn of in time.
        let mut meetings = Vec::new();
        for _ in 0..9 {
            let [last, _] = self.largest(side, [now(), 0.0])?;
            meetings.push((now() - last).abs());
        }
        let [notice, _] = self.largest(side, [1.0 + 3.0 * median(meetings), 0.0])?;
        if notice > 1e6 {
            return Err("the ranks' clocks differ; a comparison runs on one host".into());
        }

        let written = case.input(self.mpi.rank).place.len();
        let end = now() + TURN_US;
        let mut times = Vec::with_capacity(*CALLS.end());
        loop {
            // As in a real program, the input is fresh, and so in this core's cache and no other's.
            let input = bytemuck::cast_slice_mut::<u8, f32>(&mut self.buffers[0].bytes()[..4 * written]);
            input.iter_mut().zip(times.len() as i32..).for_each(|(element, at)| *element = (at & 255) as f32);
            let [last, end] = self.largest(side, [now(), end])?;
            if times.len() == *CALLS.end() || (times.len() >= *CALLS.start() && last > end) {
                return Ok(self.largest(side, [median(times), 0.0])?[0]);
            }
            let mut start = now();
            while start < last + notice {
                if self.is_crowded {
                    std::thread::yield_now();
                }
                start = now();
            }
            self.run(side, call)?;
            times.push(now() - start);
        }
    }

    fn check(&mut self, side: Side, case: &Case, call: &Timed, output: usize) -> Result<()> {
        self.checks += 1;
        let rank = self.mpi.rank;
        let values = Values { case: *case, seed: self.checks, spans_hosts: true };
        values.fill(self.buffers[0].bytes(), &case.input(rank));
        self.run(side, call)?;
        let output = self.buffers[output].bytes();
        let wrong: usize = case.output(rank).iter().map(|piece| values.count_wrong(output, piece)).sum();
        if self.largest(side, [wrong as f64, 0.0])?[0] > 0.0 {
            let who = if let Side::Mpi(_) = side { &self.mpi.version } else { "Tutti" };
            return Err(format!("{who} got a wrong {} of {} bytes", name(case.pattern), case.bytes()).into());
        }
        Ok(())
    }
}

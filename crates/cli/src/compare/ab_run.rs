//! One rank of a comparison. Both libraries run in the same process, on the same core and buffers, and take turns.

use std::path::Path;

use rustix::time::{ClockId, clock_gettime};
use tutti_plan::Collective;
use tutti_reduce::{DataType, Operation};
use tutti_runtime::{Call, Communicator, Settings, UniqueId};
use tutti_topology::{IdSet, affinity};

use super::mpi::{Function, Mpi};
use super::report::{Cell, Outcome, median};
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

    let bytes = cases.iter().map(Case::bytes).max().unwrap_or(0);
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
        let Pattern::Collective(collective) = case.pattern else { unreachable!("only collectives are compared") };
        let sides = [Side::Tutti, Side::Mpi(self.mpi.function(collective)?)];
        // MPI's broadcast has one buffer, so Tutti's gets the same.
        let output = usize::from(collective != Collective::Broadcast);
        let ends = [0, output].map(|at| self.buffers[at].bytes().as_mut_ptr());
        let call = Call::new(collective, case.data_type, case.operation, case.count).between(ends[0], ends[1]);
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
        Ok(Cell::new(collective, case.bytes(), &tutti, &mpi))
    }

    fn run(&self, side: Side, call: &Call) -> Result<()> {
        // SAFETY: the buffers have room for every case, and the size limit keeps counts within an int.
        unsafe {
            match side {
                Side::Tutti => self.comm.run(call)?,
                Side::Mpi(function) => function(call.input.cast_mut(), call.output, call.count as _),
            }
        }
        Ok(())
    }

    /// The largest of each value over all ranks. Each side does this itself, which also lets it finish its sends.
    fn largest(&self, side: Side, mut values: [f64; 2]) -> Result<[f64; 2]> {
        if let Side::Mpi(_) = side {
            self.mpi.largest(&mut values);
        } else {
            self.run(side, &Call::allreduce(DataType::F64, Operation::Max, &mut values))?;
        }
        Ok(values)
    }

    /// The slowest rank's median time of a call.
    fn turn(&mut self, side: Side, case: &Case, call: &Call) -> Result<f64> {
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

    fn check(&mut self, side: Side, case: &Case, call: &Call, output: usize) -> Result<()> {
        self.checks += 1;
        let rank = self.mpi.rank;
        let values = Values { case: *case, seed: self.checks, spans_hosts: true };
        values.fill(self.buffers[0].bytes(), &case.input(rank));
        self.run(side, call)?;
        let output = self.buffers[output].bytes();
        let wrong: usize = case.output(rank).iter().map(|piece| values.count_wrong(output, piece)).sum();
        if self.largest(side, [wrong as f64, 0.0])?[0] > 0.0 {
            let who = if let Side::Mpi(_) = side { &self.mpi.version } else { "Tutti" };
            return Err(format!("{who} got a wrong {} of {} bytes", case.pattern.name(), case.bytes()).into());
        }
        Ok(())
    }
}

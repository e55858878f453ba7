//! Heat flows along a rod whose ends are held at 100 and 0 degrees. Each rank has a stretch of it.

use tutti_ccl::{Call, Communicator, Op};

const CELLS: usize = 19;

fn main() -> tutti_ccl::Result<()> {
    let world = Communicator::from_env()?;
    // Ranks beyond the number of cells have nothing to do.
    let Some(comm) = world.split((world.rank() < CELLS).then_some(0), 0)? else { return Ok(()) };
    let rank = comm.rank();
    let size = comm.size();
    let counts: Vec<usize> = (0..size).map(|rank| (CELLS + rank) / size).collect();

    let mut cells = vec![0.0_f64; counts[rank]];
    let mut left = [100.0];
    let mut right = [0.0];
    let mut change = [f64::INFINITY];
    while change[0] > 1e-4 {
        let mut halos = Vec::new();
        if rank > 0 {
            halos.extend([Call::send(&cells[..1], rank - 1, 0), Call::receive(&mut left, rank - 1, 0)]);
        }
        if rank + 1 < size {
            halos.extend([Call::send(&cells[cells.len() - 1..], rank + 1, 0), Call::receive(&mut right, rank + 1, 0)]);
        }
        tutti_ccl::group(halos.into_iter().map(|call| (&comm, call)))?;

        let before = [&left[..], &cells, &right].concat();
        change = [0.0];
        for (cell, around) in cells.iter_mut().zip(before.windows(3)) {
            *cell = (around[0] + around[2]) / 2.0;
            change[0] = change[0].max((*cell - around[1]).abs());
        }
        comm.allreduce_in_place(&mut change, Op::Max)?;
    }

    let mut rod = [0.0; CELLS];
    comm.gatherv(&cells, &mut rod, &counts, 0)?;
    if rank == 0 {
        println!("{rod:.0?}");
    }
    Ok(())
}

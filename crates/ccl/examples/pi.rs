//! Integrates 4 / (1 + x²) from 0 to 1, with a share of the interval on each rank.

use tutti_ccl::{Communicator, Located, Op};

const STEPS: usize = 1_000_000;

fn main() -> tutti_ccl::Result<()> {
    let comm = Communicator::from_env()?;
    let rank = comm.rank();
    let size = comm.size();

    let height = |step: usize| 4.0 / (1.0 + ((step as f64 + 0.5) / STEPS as f64).powi(2));
    let area = (STEPS * rank / size..STEPS * (rank + 1) / size).map(height).sum::<f64>() / STEPS as f64;

    let mut pi = [0.0];
    comm.reduce(&[area], &mut pi, Op::Sum, 0)?;
    let mut largest = [Located { value: area, location: rank as u64 }];
    comm.reduce_in_place(&mut largest, Op::MaxLoc, 0)?;

    if rank == 0 {
        println!("pi is {:.9}; rank {} had the largest share", pi[0], largest[0].location);
    }
    Ok(())
}

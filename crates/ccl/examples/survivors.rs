//! Counts the primes below a million, although a rank dies on the way.
//!
//! Run it with `tutti run -n 4 --keep-going`. The argument is the rank that dies, by default 0.

use tutti_ccl::{Communicator, ErrorKind, Op};

const ROUNDS: usize = 20;
const NUMBERS_A_ROUND: usize = 50_000;

fn is_prime(number: usize) -> bool {
    number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

/// Goes on from the rounds whose counts are in `counts`, until there are all.
fn count(comm: &Communicator, counts: &mut Vec<u64>, is_doomed: bool) -> tutti_ccl::Result<()> {
    // The call in which a rank was lost may have ended well on some ranks, so all go back to the one that is behind.
    let mut done = [counts.len() as u64];
    comm.allreduce_in_place(&mut done, Op::Min)?;
    counts.truncate(done[0] as usize);

    for round in counts.len()..ROUNDS {
        if is_doomed && round == ROUNDS / 2 {
            std::process::exit(1);
        }
        let numbers = (round * NUMBERS_A_ROUND..(round + 1) * NUMBERS_A_ROUND).skip(comm.rank()).step_by(comm.size());
        let mut primes = [numbers.filter(|&number| is_prime(number)).count() as u64];
        comm.allreduce_in_place(&mut primes, Op::Sum)?;
        counts.push(primes[0]);
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let doomed: usize = std::env::args().nth(1).map_or(Ok(0), |rank| rank.parse())?;
    let mut comm = Communicator::from_env()?;
    let mut counts = Vec::new();
    let is_doomed = comm.rank() == doomed && comm.size() > 1;

    while let Err(error) = count(&comm, &mut counts, is_doomed) {
        if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout) {
            return Err(error.into());
        }
        let (rest, survivors) = comm.recover()?;
        if rest.rank() == 0 {
            println!("{error}; ranks {survivors:?} go on");
        }
        comm = rest;
    }
    if comm.rank() == 0 {
        println!("there are {} primes below a million", counts.iter().sum::<u64>());
    }
    Ok(())
}

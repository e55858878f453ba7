//! Sums squares in a job that loses a rank, takes in a new one, and hands it the state.
//!
//! Run it with `tutti run -n 4 --keep-going`. Here rank 0 starts the new process itself. On a cluster a scheduler would
//! start it on a new host, and the id would reach it by a file or a store.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use tutti_ccl::{Communicator, ErrorKind, Op, Settings, UniqueId};

const ROUNDS: usize = 20;
const NUMBERS_A_ROUND: usize = 1000;

/// Goes on from the rounds whose sums are in `sums`, until there are all.
fn work(comm: &Communicator, sums: &mut Vec<u64>, is_doomed: bool) -> tutti_ccl::Result<()> {
    // All ranks take over rank 0's state. That serves a new rank, and one whose last call ended otherwise than rank 0's.
    let mut done = [sums.len() as u64];
    comm.broadcast_in_place(&mut done, 0)?;
    sums.resize(done[0] as usize, 0);
    comm.broadcast_in_place(sums, 0)?;

    for round in sums.len()..ROUNDS {
        if is_doomed && round == ROUNDS / 2 {
            std::process::exit(1);
        }
        let numbers = (round * NUMBERS_A_ROUND..(round + 1) * NUMBERS_A_ROUND).skip(comm.rank()).step_by(comm.size());
        let mut sum = [numbers.map(|number| (number * number) as u64).sum()];
        comm.allreduce_in_place(&mut sum, Op::Sum)?;
        sums.push(sum[0]);
    }
    Ok(())
}

/// Starts this program as `rank` of `size`. The id is a secret, so it goes through a pipe and not in an argument.
fn start(rank: usize, size: usize, id: UniqueId) -> std::io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.args([rank, size].map(|number| number.to_string())).stdin(Stdio::piped()).spawn()?;
    child.stdin.take().expect("it is piped").write_all(&id.to_bytes())?;
    Ok(child)
}

fn main() -> Result<(), Box<dyn Error>> {
    let settings = Settings::load()?;
    let arguments = std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<usize>, _>>()?;
    let mut comm = match arguments[..] {
        [rank, size] => {
            let mut id = [0; 128];
            std::io::stdin().read_exact(&mut id)?;
            Communicator::join(&UniqueId::from_bytes(id)?, rank, size, &settings)?
        }
        _ => Communicator::from_env()?,
    };
    let size = comm.size();
    let is_doomed = arguments.is_empty() && comm.rank() == 1;
    let mut sums = Vec::new();
    let mut children = Vec::new();

    while let Err(error) = work(&comm, &mut sums, is_doomed) {
        if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout) {
            return Err(error.into());
        }
        (comm, _) = comm.recover()?;
        if comm.size() == size {
            continue;
        }
        let id = (comm.rank() == 0).then(|| UniqueId::generate(&settings)).transpose()?;
        if let Some(id) = id {
            println!("{error}; {} ranks go on, and grow to {size} again", comm.size());
            for rank in comm.size()..size {
                children.push(start(rank, size, id)?);
            }
        }
        comm = comm.grow(size, id.as_ref())?;
    }
    if comm.rank() == size - 1 {
        println!("the squares below {} sum to {}", ROUNDS * NUMBERS_A_ROUND, sums.iter().sum::<u64>());
    }
    drop(comm);
    for mut child in children {
        child.wait()?;
    }
    Ok(())
}

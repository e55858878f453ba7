//! The rank that the launcher tests start, as a function that Python can call too.

use std::error::Error;
use std::io::{self, Write};

use tutti_ccl::{Communicator, Op, Settings};
use tutti_launch::Job;

/// Enough elements for a message of several slices.
const COUNT: usize = 1 << 14;

/// Sums over two communicators, prints how that went, and returns an exit code.
#[unsafe(no_mangle)]
pub extern "C" fn tutti_rank_main() -> i32 {
    let (line, code) = match run() {
        Ok(line) => (line, 0),
        Err(error) => match error.downcast_ref::<tutti_ccl::Error>() {
            Some(error) => (format!("failed with {:?}: {error}", error.kind()), 1),
            None => (format!("failed with {error}"), 1),
        },
    };
    // One write, so that the lines of different ranks do not mingle.
    io::stdout().write_all((line + "\n").as_bytes()).map_or(1, |()| code)
}

fn run() -> Result<String, Box<dyn Error>> {
    let (first, second) = (communicator()?, communicator()?);
    let (rank, size) = (first.rank(), first.size());
    for communicator in [second, first] {
        let mut sums = vec![0; COUNT];
        communicator.allreduce(&vec![1u32 << rank; COUNT], &mut sums, Op::Sum)?;
        if sums != vec![(1 << size) - 1; COUNT] {
            return Err(format!("wrong sums on rank {rank}").into());
        }
    }
    Ok(format!("rank {rank} of {size} is done"))
}

/// With `PRETEND_HOSTS`, the ranks are dealt out to that many hosts.
fn communicator() -> Result<Communicator, Box<dyn Error>> {
    let Ok(hosts) = std::env::var("PRETEND_HOSTS") else { return Ok(Communicator::from_env()?) };
    let rank = Job::detect(None)?.ok_or("no launcher")?.rank;
    let mut settings = Settings::load()?;
    settings.set("host_id", rank % hosts.parse::<u32>()?)?;
    Ok(Communicator::from_settings(&settings)?)
}

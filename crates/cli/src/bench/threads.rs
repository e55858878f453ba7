//! Ranks as threads of this process.

use std::process::ExitCode;
use std::thread;

use tutti_runtime::{Communicator, Settings, UniqueId};

use crate::{Result, output};

/// Runs `rank` on each of `ranks` threads. The first to fail says why and ends the process, as a launcher would.
pub fn run(ranks: usize, rank: impl Fn(&Communicator) -> Result<ExitCode> + Sync) -> Result<ExitCode> {
    static FAILED: std::sync::Once = std::sync::Once::new();
    let fail = |cause: &dyn std::fmt::Display| -> ! {
        FAILED.call_once(|| {
            output::tell(format_args!("{cause}"));
            std::process::exit(1);
        });
        unreachable!("the first failure ended the process")
    };
    let settings = Settings::load()?;
    let id = UniqueId::generate_local(&settings)?;
    let take_part = |number| {
        // It outlives the report of a failure, which the other ranks would otherwise answer with their own.
        let comm = Communicator::join(&id, number, ranks, &settings).unwrap_or_else(|error| fail(&error));
        rank(&comm).unwrap_or_else(|error| fail(&error))
    };
    Ok(thread::scope(|scope| {
        for number in 1..ranks {
            if let Err(cause) = thread::Builder::new().spawn_scoped(scope, move || take_part(number)) {
                fail(&format_args!("cannot start a thread for rank {number}: {cause}"));
            }
        }
        take_part(0)
    }))
}

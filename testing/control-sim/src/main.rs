//! Runs many seeds, replays one, or measures a large job.

use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use clap::Parser;
use tutti_control_sim::{Bug, Figures, Scenario, run, start_up};

/// Runs Tutti's start-up, failure detection and agreement under simulated faults.
#[derive(Parser)]
enum Command {
    /// Checks the seeds from FIRST up to END on all CPUs, and lists those that break a promise
    Seeds {
        first: u64,
        end: u64,
        /// Gives the driver a fault, which the checks should find
        #[arg(long)]
        bug: Option<Bug>,
    },
    /// Plays one seed, and prints all that happens
    Replay { seed: u64 },
    /// Starts so many ranks, 8 a host, kills one, and prints what the start-up and the recovery take
    Scale { ranks: Vec<u32> },
}

fn main() -> ExitCode {
    let violations = match Command::parse() {
        Command::Seeds { first, end, bug } => check_seeds(first, end, bug),
        Command::Replay { seed } => {
            let scenario = Scenario::of_seed(seed);
            println!("{scenario:?}");
            let start_up = start_up::Scenario::of_seed(seed);
            println!("{start_up:?}");
            Vec::from_iter(
                [start_up::run(&start_up, true), run(&scenario, false, true)].into_iter().filter_map(Result::err),
            )
        }
        Command::Scale { ranks } => ranks.into_iter().filter_map(|size| measure(size).err()).collect(),
    };
    for violation in violations.iter().take(20) {
        println!("{violation}");
    }
    println!("{} violations", violations.len());
    ExitCode::from(u8::from(!violations.is_empty()))
}

fn check_seeds(first: u64, end: u64, bug: Option<Bug>) -> Vec<String> {
    let next = AtomicU64::new(first);
    let violations = Mutex::new(Vec::new());
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&seed| seed < end) {
            let mut scenario = Scenario::of_seed(seed);
            scenario.bug = bug;
            if let Err(violation) =
                start_up::run(&start_up::Scenario::of_seed(seed), false).and_then(|_| run(&scenario, false, false))
            {
                violations.lock().expect("no thread panics").push(format!("seed {seed} {violation}"));
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    violations.into_inner().expect("no thread panics")
}

fn measure(size: u32) -> Result<(), String> {
    let starting = start_up::run(&start_up::Scenario::faultless(size), false)?;
    let shrinking = run(&Scenario::one_kill(size), true, false)?;
    for (verb, Figures { time, messages, bytes, sockets }) in [("start", starting), ("shrink", shrinking)] {
        println!(
            "{size} ranks {verb} in {time:.2?}; the busiest have {messages} messages, {bytes} bytes, {sockets} sockets"
        );
    }
    Ok(())
}

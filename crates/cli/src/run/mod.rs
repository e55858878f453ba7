//! `tutti run`: starts the ranks of a job on this host and sees them to their end.

pub mod bind;
mod job;
mod preload;
mod unix;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use bind::Target;
pub use job::Launch;

use crate::output::tell;
use crate::{Result, parsers};

/// Start the ranks of a program on this host
///
/// Each rank gets TUTTI_RANK, TUTTI_WORLD_SIZE and a fresh TUTTI_SECRET; rank 0 gets standard input. Signals are
/// forwarded. When a rank fails the others are ended, and its status becomes this command's.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti run -n 4 ./solver --steps 100
  tutti run -n 2 sh -c 'echo I am $TUTTI_RANK of $TUTTI_WORLD_SIZE'
  tutti run -n 8 --bind numa --report-bindings ./solver
  tutti run -n 8 --keep-going ./survivor
  tutti run --as-nccl torchrun --nproc-per-node 2 train.py
  tutti run --as-mpi mpirun -n 4 ./solver")]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, value_parser = parsers::local_ranks, required_unless_present_any = ["as_nccl", "as_mpi"])]
    ranks: Option<u32>,
    /// Put Tutti in NCCL's place. Without -n, this command becomes the program, which starts its own ranks
    #[arg(long)]
    as_nccl: bool,
    /// Have Tutti take the collectives of an MPI program. This command becomes the MPI's launcher
    #[arg(long, conflicts_with_all = ["ranks", "as_nccl"])]
    as_mpi: bool,
    /// Bind each rank to some of the CPUs that this command may use
    #[arg(long, value_name = "TO", ignore_case = true, num_args = 0..=1, default_missing_value = "auto")]
    #[arg(alias = "bind-to", requires = "ranks")]
    bind: Option<Target>,
    /// Say where each rank is bound
    #[arg(long, requires = "bind")]
    report_bindings: bool,
    /// Let the other ranks run on when one fails
    #[arg(long, requires = "ranks")]
    keep_going: bool,
    /// Seconds between asking ranks to end (SIGTERM) and ending them (SIGKILL)
    #[arg(long, value_name = "SECONDS", default_value_t = job::GRACE_SECONDS, requires = "ranks")]
    grace: u32,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { ranks, as_nccl, as_mpi, bind, report_bindings, keep_going, grace, command } = arguments;
    let variables = match (as_nccl, as_mpi) {
        (true, _) => preload::as_nccl()?,
        (_, true) => preload::as_mpi()?,
        _ => Vec::new(),
    };
    let Some(ranks) = ranks else {
        let cause = Command::new(&command[0]).args(&command[1..]).envs(variables).exec();
        tell(format_args!("cannot start {:?}: {cause}", command[0]));
        return Ok(job::unstarted(&cause).into());
    };
    let mut cpus = Vec::new();
    if let Some(target) = bind {
        let machine = bind::machine(target)?;
        machine.warnings.iter().for_each(|warning| tell(format_args!("{warning}")));
        for place in bind::place(&machine, target, ranks, true)? {
            if report_bindings {
                tell(format_args!("{}", place.describe(&machine)));
            }
            cpus.push(place.cpus);
        }
    }
    Launch { keep_going, grace: Duration::from_secs(grace.into()), cpus, variables, ..Launch::new(command, ranks) }
        .run()
}

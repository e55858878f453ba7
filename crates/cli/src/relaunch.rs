//! The `-n` of commands that are themselves the ranks of a job.

use std::process::ExitCode;

use tutti_runtime::Settings;

use crate::Result;
use crate::run::{self, Launch};

/// Runs this command line again with `--launched` on each of `ranks` ranks, each on its own CPU if there are enough.
pub fn relaunch(ranks: u32) -> Result<ExitCode> {
    // A mistake is reported here once, and not by every rank.
    tutti_runtime::locality::source(&Settings::load_from(std::env::vars_os())?.0).check()?;

    let mut command: Vec<_> =
        [std::env::current_exe()?.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    command.insert(2, "--launched".into());
    Launch { cpus: run::bind::thread_each(ranks)?, ..Launch::new(command, ranks) }.run()
}

/// Reports a bad tuning table or schedule file once, before ranks that would each do so are started.
pub fn check_table() -> Result<()> {
    tutti_runtime::find_tuning(&Settings::load_from(std::env::vars_os())?.0)?;
    Ok(())
}

/// The CPUs that this process's affinity and quota let it keep busy.
pub fn cpus_here() -> u32 {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32)
}

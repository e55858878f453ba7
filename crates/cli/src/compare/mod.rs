//! `tutti compare`: starts a job under each MPI, whose ranks time that MPI and Tutti in turns.

mod ab_run;
mod mpi;
mod report;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::value_parser;
use tutti_plan::Collective::{self, *};
use tutti_reduce::{DataType, Operation};
use tutti_runtime::Settings;

use crate::bench::case::{Case, Pattern};
use crate::{Result, output, parsers, run};
use mpi::Installation;
use report::{Outcome, PINGPONG};

/// What is timed unless others are named.
const USUAL: [Collective; 6] = [Allreduce, Allgather, ReduceScatter, Alltoall, Broadcast, Reduce];
/// MPI counts elements in an int.
const MOST_BYTES: usize = 4 << 30;

/// Time Tutti beside your MPI, on this host
///
/// Both run in the same processes and take turns, and both have their results checked. It needs the MPI's mpicc and
/// mpiexec, a C compiler, and an idle machine.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti compare
  tutti compare allreduce -n 8 --mpi /opt/mpich --mpi /opt/openmpi
  tutti compare --json -- --oversubscribe")]
pub struct Arguments {
    /// Any collectives, pingpong, or all [default: allreduce allgather reduce_scatter alltoall broadcast reduce]
    #[arg(value_name = "CALL", value_parser = named)]
    calls: Vec<Named>,
    /// Start this many ranks, each on its own CPU if there are enough
    #[arg(short = 'n', long, value_parser = parsers::local_ranks, default_value_t = 2)]
    ranks: u32,
    /// The folder that holds an MPI's bin/mpicc; may be repeated [default: the MPI on the PATH]
    #[arg(long, value_name = "PREFIX")]
    mpi: Vec<PathBuf>,
    #[command(flatten)]
    sizes: parsers::Sizes<8>,
    /// The turns that each library has at each size
    #[arg(long, value_parser = value_parser!(u32).range(1..=1000), default_value_t = 5)]
    rounds: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Arguments for mpiexec
    #[arg(last = true, value_name = "MPIEXEC_ARGUMENT")]
    passed: Vec<OsString>,
    /// Marks a rank, and names the compiled library. Rank 0 leaves the times beside that.
    #[arg(long, hide = true)]
    launched: Option<PathBuf>,
    /// Each rank's CPU.
    #[arg(long, hide = true)]
    launched_on: Vec<u32>,
}

/// The calls that one word names.
#[derive(Clone)]
struct Named(Vec<Pattern>);

fn named(text: &str) -> Result<Named, String> {
    let all = Collective::ALL.map(Pattern::Collective).into_iter().chain([Pattern::SendRecv]);
    match (Collective::named(text), text.replace(['-', '_'], "").to_lowercase().as_str()) {
        (Some(collective), _) => Ok(Named(vec![Pattern::Collective(collective)])),
        (_, PINGPONG) => Ok(Named(vec![Pattern::SendRecv])),
        (_, "all") => Ok(Named(all.collect())),
        _ => Err(parsers::unknown(text, all.map(report::name).chain(["all"]))),
    }
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let cases = arguments.cases()?;
    if let Some(library) = &arguments.launched {
        let outcome = ab_run::take_part(library, arguments.ranks, &arguments.launched_on, &cases, arguments.rounds)?;
        return outcome.map_or(Ok(()), |outcome| Ok(std::fs::write(times(library), serde_json::to_vec(&outcome)?)?));
    }
    Settings::load()?;
    let mut installations = Vec::from_iter(arguments.mpi.iter().map(|prefix| Installation(Some(prefix))));
    if installations.is_empty() {
        installations.push(Installation(None));
    }
    // All are compiled first, so that a wrong prefix shows at once.
    let folders = installations.iter().map(|_| tempfile::tempdir()).collect::<Result<Vec<_>, _>>()?;
    let compiled = installations.iter().zip(&folders).map(|(mpi, folder)| Ok((mpi, mpi.compile(folder.path())?)));
    let compiled = compiled.collect::<Result<Vec<_>>>()?;
    let outcomes = compiled.iter().map(|(mpi, library)| arguments.launch(mpi, library)).collect::<Result<Vec<_>>>()?;
    if arguments.json {
        return output::print_json(&report::json(&outcomes, arguments.ranks));
    }
    output::print(&report::table(&outcomes)).map(drop)
}

fn times(library: &Path) -> PathBuf {
    library.with_extension("json")
}

impl Arguments {
    fn cases(&self) -> Result<Vec<Case>> {
        let sizes = self.sizes.list()?;
        if sizes.iter().any(|&size| size > MOST_BYTES) {
            return Err("MPI's counts limit a comparison to 4 GiB; lower -e".into());
        }
        let mut cases = Vec::new();
        let usual = USUAL.map(Pattern::Collective).into_iter().filter(|_| self.calls.is_empty());
        for pattern in usual.chain(self.calls.iter().flat_map(|named| named.0.clone())) {
            if pattern == Pattern::SendRecv && self.ranks == 1 {
                return Err(format!("{PINGPONG} needs two ranks or more").into());
            }
            let ranks = self.ranks as usize;
            let empty = Case { pattern, data_type: DataType::F32, operation: Operation::Sum, root: 0, ranks, count: 0 };
            cases.extend(sizes.iter().map(|&bytes| empty.sized(bytes)));
        }
        cases.dedup();
        Ok(cases)
    }

    fn launch(&self, mpi: &Installation<'_>, library: &Path) -> Result<Outcome> {
        let launcher = mpi.program("mpiexec");
        if !self.json {
            output::tell(format_args!("timing under {}", launcher.display()));
        }
        let mut command = Command::new(&launcher);
        command.args(["-n", &self.ranks.to_string()]).args(&self.passed).arg(std::env::current_exe()?);
        command.args(["compare", "--launched"]).arg(library);
        for cpu in run::bind::thread_each(self.ranks)?.iter().filter_map(|cpus| cpus.first()) {
            command.arg(format!("--launched-on={cpu}"));
        }
        // Open MPI would take its own arguments a second time, even from behind the program's name.
        command.args(std::env::args_os().skip(2).take_while(|argument| argument != "--"));
        // What MPI prints must not get into the table.
        command.stdin(Stdio::null()).stdout(std::io::stderr());
        let status = command.status().map_err(|cause| format!("cannot start {}: {cause}", launcher.display()))?;
        match std::fs::read(times(library)) {
            Ok(times) if status.success() => Ok(serde_json::from_slice(&times)?),
            _ => Err(format!("the job under {} gave no times ({status})", launcher.display()).into()),
        }
    }
}

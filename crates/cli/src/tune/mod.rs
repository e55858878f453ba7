//! `tutti tune`.

mod report;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use tutti_plan::Collective;
use tutti_runtime::{Communicator, MAX_RANKS_A_HOST, Settings};
use tutti_settings::{ScheduleFiles, TableChoice};
use tutti_tune::{Point, Scope, Store, digest, greatest};

use crate::relaunch::{cpus_here, relaunch};
use crate::{Result, output, parsers};

/// Measure this machine, and write the table by which later jobs on it choose algorithms
///
/// Under a launcher it joins that job, and rank 0 writes the table. Otherwise it starts a rank for each CPU.
#[derive(clap::Args, Hash)]
#[command(after_help = "\
Examples:
  tutti tune
  tutti tune allreduce allgather -n 8 --ranks-per-host 4,8
  srun -N 16 --ntasks-per-node 8 tutti tune --host-counts 2,4,16 --seconds 120
  tutti tune allreduce -n 4 --schedule mine.txt --schedule synthesised.xml
  tutti tune allreduce -n 4 --compare --dry-run")]
pub struct Arguments {
    /// Such as allreduce or reduce_scatter [default: all]
    #[arg(value_name = "COLLECTIVE", value_parser = tunable, value_delimiter = ',')]
    collectives: Vec<Collective>,
    /// Start this many ranks, each on its own CPU if there are enough
    #[arg(short = 'n', long, value_parser = parsers::local_ranks)]
    ranks: Option<u32>,
    /// The numbers of hosts to tune for, such as 1,2,8 [default: the job's, and 1]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = count)]
    host_counts: Vec<u32>,
    /// The numbers of ranks on each [default: the job's, 1 across hosts, and 2, 4 and 8 on one]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = count)]
    ranks_per_host: Vec<u32>,
    /// The first size of the larger buffer [default: 8, whose rule holds below it too]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parsers::size)]
    minbytes: Option<usize>,
    /// The limit of the sizes [default: 16M, whose rule holds above it too]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parsers::size)]
    maxbytes: Option<usize>,
    /// The factor between the sizes at which a rule may start
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: u32,
    /// A schedule file to race beside the built-in algorithms; may be repeated
    #[arg(long, value_name = "FILE")]
    schedule: Vec<String>,
    /// About the most time to take; with too little, the larger sizes are left to the cost model
    #[arg(long, default_value_t = 45, value_parser = count)]
    seconds: u32,
    /// The table, or its folder [default: where the `table` setting leads]
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Drop all that the table holds, even if it cannot be read
    #[arg(long)]
    replace: bool,
    /// Print the rules, and write nothing
    #[arg(long, conflicts_with_all = ["output", "replace"])]
    dry_run: bool,
    /// Also time every combination at every size, however long that takes, and report how close the tuner came
    #[arg(long)]
    compare: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Marks the ranks that the command starts.
    #[arg(long, hide = true)]
    launched: bool,
}

fn tunable(text: &str) -> Result<Collective, String> {
    match parsers::collective(text.trim())? {
        Collective::Alltoallv => Err("it always runs pairwise, so there is nothing to tune".into()),
        collective => Ok(collective.uniform()),
    }
}

fn count(text: &str) -> Result<u32, String> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("give a whole number from 1".into())
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let started = Instant::now();
    arguments.sizes()?;
    let settings = Settings::load_from(std::env::vars_os())?.0;
    if let Some(ranks) = arguments.ranks.filter(|_| !arguments.launched) {
        return arguments.launch(ranks, &settings);
    }
    let mut untuned = Settings::load()?;
    untuned.table = TableChoice::Off;
    untuned.schedules.clear();
    let world = Communicator::from_env(&untuned)?;
    if world.size() == 1 {
        return arguments.launch(cpus_here().clamp(2, MAX_RANKS_A_HOST as u32), &settings);
    }

    // Only rank 0 says what is wrong, and does so before another rank's exit can make a launcher end it.
    let is_writer = world.rank() == 0;
    let is_pretence = tutti_tune::has_pretended_hosts(&world)?;
    let prepared = arguments.points(&world.hosts()).and_then(|points| {
        let files = if is_writer { arguments.files(&points, &settings)? } else { ScheduleFiles::default() };
        Ok((points, files, if is_writer { arguments.store(&settings, is_pretence)? } else { None }))
    });
    let own = digest(arguments);
    let [most, least] = greatest(&world, [own, !own])?;
    let prepared = if most == !least { prepared } else { Err("the ranks were given different arguments".into()) };
    prepared.as_ref().err().filter(|_| is_writer).inspect(|error| output::tell(format_args!("{error}")));
    let has_any_rank_failed = greatest(&world, [prepared.is_err().into()])? != [0];
    let Some((points, files, store)) = prepared.ok().filter(|_| !has_any_rank_failed) else {
        return Ok(ExitCode::FAILURE);
    };

    let total = points.len() * arguments.collectives().len();
    let scope = Scope {
        points,
        collectives: arguments.collectives(),
        files: tutti_tune::share_files(&world, files)?,
        sizes: arguments.sizes()?,
        seconds: arguments.seconds.into(),
        compare: arguments.compare,
    };
    let findings = tutti_tune::measure(&world, &scope, started, |findings| {
        if let Some(latest) = findings.last().filter(|_| is_writer) {
            output::tell(format_args!("[{}/{total}] {}", findings.len(), report::progress(latest)));
        }
    })?;
    let seconds = started.elapsed().as_secs_f64();
    let reported = is_writer.then(|| report::conclude(arguments, &findings, store, seconds));
    greatest(&world, [0])?;
    reported.transpose().map(|_| ExitCode::SUCCESS)
}

impl Arguments {
    /// Starts the ranks, once it is known that they would have no mistake to report.
    fn launch(&self, ranks: u32, settings: &Settings) -> Result<ExitCode> {
        // Without shared memory every rank is a host.
        let hosts = Vec::from_iter((0..ranks).map(|rank| if settings.transports.shm { 0 } else { rank }));
        self.files(&self.points(&hosts)?, settings)?;
        self.store(settings, !settings.transports.shm)?;
        relaunch(ranks)
    }

    fn points(&self, hosts: &[u32]) -> Result<Vec<Point>> {
        Ok(tutti_tune::points(hosts, &self.host_counts, &self.ranks_per_host)?)
    }

    fn files(&self, points: &[Point], settings: &Settings) -> Result<ScheduleFiles> {
        tutti_tune::read_files(&self.schedule, points, &self.collectives(), settings.reproducible)
    }

    fn store(&self, settings: &Settings, has_pretended_hosts: bool) -> Result<Option<Store>> {
        if has_pretended_hosts && !self.dry_run && self.output.is_none() && settings.table == TableChoice::Auto {
            let why = "some of the job's hosts are one machine, parted by the `transports` or `host_id` setting or by \
                       a container, and jobs on real hosts would follow what is timed over its loopback";
            return Err(format!("{why}; name a table of their own in TUTTI_TABLE or --output").into());
        }
        (!self.dry_run).then(|| Store::open(settings, self.output.as_deref(), self.replace)).transpose()
    }

    fn collectives(&self) -> Vec<Collective> {
        let is_wanted = |it: &Collective| self.collectives.is_empty() || self.collectives.contains(it);
        Collective::ALL.into_iter().filter(|it| !it.has_counts()).filter(is_wanted).collect()
    }

    fn sizes(&self) -> Result<Vec<u64>> {
        let sizes = parsers::sizes(self.minbytes, self.maxbytes, self.stepfactor)?;
        Ok(sizes.into_iter().map(|size| size as u64).collect())
    }
}

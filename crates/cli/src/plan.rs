//! `tutti plan`.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tutti_plan::{
    ALGORITHMS, Algorithm, Collective, Constraints, Placement, Proof, Query, Reason, Schedule, Strategy, Task,
    WireFormat, file,
};
use tutti_reduce::{DataType, Operation};
use tutti_runtime::depends_on_order;
use tutti_settings::{ScheduleFiles, Settings};

use crate::explain::{estimates, imagine};
use crate::{Result, output, parsers};

/// The proof's time and memory grow with the square of the ranks; at this many it takes under a second.
const MOST_PROVED: u32 = 256;

/// Print a rank's schedule for a collective, and prove all ranks' schedules together
///
/// The proof runs them on symbolic data. It is skipped, with a note, for more than 256 ranks, unless a file is read
/// or written.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti plan allreduce -n 8
  tutti plan allreduce -n 6 --algorithm ring --rank 2
  tutti plan allreduce --hosts 0,0,1,1,1 --bytes 16M
  tutti plan allgather --hosts 32x4
  tutti plan broadcast -n 64 --bytes 16M --root 5 --json
  tutti plan allreduce -n 4 --algorithm ring --output ring.txt
  tutti plan --schedule ring.txt")]
pub struct Arguments {
    /// Such as allreduce, reduce_scatter or barrier
    #[arg(value_parser = parsers::collective, required_unless_present = "schedule")]
    collective: Option<Collective>,
    /// How many ranks take part
    #[arg(short = 'n', long, required_unless_present_any = ["hosts", "schedule"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(parsers::MOST_RANKS)))]
    ranks: Option<u32>,
    /// Each rank's host, such as 0,0,1,1, or hosts x ranks a host, such as 32x4 [default: all on one]
    #[arg(long, value_parser = parsers::hosts)]
    hosts: Option<parsers::Hosts>,
    /// The network paths of each host, for the cost model
    #[arg(long, requires = "hosts", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    rails: u32,
    /// A flat algorithm [default: what a call would get]
    #[arg(long, value_parser = parsers::algorithm)]
    algorithm: Option<Algorithm>,
    /// A schedule file, in Tutti's format or MSCCL's, which gives the collective, the ranks and the root
    #[arg(long, value_name = "FILE", conflicts_with = "algorithm")]
    schedule: Option<String>,
    /// Also write all ranks' schedules to this file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The size of the larger buffer, for the cost model
    #[arg(long, value_name = "SIZE", value_parser = parsers::size, default_value = "1M")]
    bytes: usize,
    /// The element type, for the cost model
    #[arg(short = 'd', long, value_name = "TYPE", value_parser = parsers::data_type, default_value = "f32")]
    datatype: DataType,
    /// plain, lossless or int8: how floats travel between hosts
    #[arg(long, value_name = "FORMAT", value_parser = parsers::compression, default_value = "plain")]
    #[arg(requires = "hosts", conflicts_with = "output")]
    compression: WireFormat,
    /// The CPUs that a host's ranks share, for the cost model [default: one for each rank]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Whose schedule to print
    #[arg(long, default_value_t = 0)]
    rank: u32,
    /// The root, where the collective has one [default: 0]
    #[arg(long)]
    root: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

struct Plan {
    task: Task,
    query: Query,
    cpus: u32,
    hosts: u32,
    algorithm: Strategy,
    chosen_by: &'static str,
    /// Names and microseconds, the cheapest first.
    candidates: Vec<(String, f64)>,
    schedule: Schedule,
    proof: Option<Proof>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let plan = Plan::new(arguments)?;
    if arguments.json { output::print_json(&plan.to_json()) } else { output::print(&plan.to_text()).map(drop) }
}

/// Writes a file only if it can be read back and proved.
fn save(path: &Path, task: &Task, schedule: impl FnMut(&Task) -> Schedule) -> Result<Proof> {
    let refusal = |cause: String| format!("cannot write the schedule file {}: {cause}", path.display());
    let text = file::write(task, schedule).map_err(|bad| refusal(bad.cause))?;
    let proved = file::read(&text).map_err(|bad| refusal(bad.cause))?;
    std::fs::write(path, text).map_err(|cause| refusal(cause.to_string()))?;
    Ok(proved.proof())
}

impl Plan {
    fn new(arguments: &Arguments) -> Result<Self> {
        let &Arguments { rank, rails, .. } = arguments;
        let file = arguments.schedule.as_ref().map(|path| ScheduleFiles::default().load(path)).transpose()?;
        let in_file = file.as_ref().and_then(Algorithm::proved).map(|proved| proved.task());
        let collective = arguments.collective.or(in_file.map(|task| task.collective)).expect("clap requires either");
        let labels = arguments.hosts.as_ref().map_or(&[][..], |placement| &placement.0);
        let unplaced = in_file.filter(|_| labels.is_empty()).map(|task| task.ranks);
        let ranks = arguments.ranks.or(unplaced).unwrap_or(labels.len() as u32);
        if !labels.is_empty() && labels.len() != ranks as usize {
            return Err(format!("--ranks is {ranks}, but --hosts places {}", labels.len()).into());
        }
        if arguments.root.is_some() && !collective.has_root() {
            return Err(format!("--root was given, but {collective} has no root").into());
        }
        let task =
            Task { collective, ranks, rank, root: arguments.root.or(in_file.map(|task| task.root)).unwrap_or(0) };
        if let Some(file) = &file
            && let Some(why) = file.misfit(&Task { rank: 0, ..task })
        {
            return Err(format!("{file} {why}").into());
        }
        for (flag, value) in [("--rank", rank), ("--root", task.root)] {
            if value >= ranks {
                return Err(format!("{flag} is {value}, but the ranks are 0 to {}", ranks - 1).into());
            }
        }

        let widening = if collective.reduces() { arguments.datatype.widening() } else { 1 };
        let bytes = if collective == Collective::Barrier { 0 } else { arguments.bytes as u64 };
        let query = Query { collective, ranks, bytes, widening };
        let cpus = arguments.cpus.unwrap_or(ranks);
        let placement =
            if labels.is_empty() { Placement::one_host(ranks, cpus) } else { Placement::new(&[labels], cpus, rails)? };
        let hosts = placement.hosts();
        let cpus = arguments.cpus.unwrap_or(placement.most_on_a_host());

        let settings = Settings::load()?;
        let levels = settings.level_algorithms(collective);
        let constraints = Constraints { flat: !settings.hierarchy, levels: &levels };
        let selection = imagine(placement, settings)?;
        let format = if hosts > 1 { arguments.compression } else { WireFormat::Plain };
        let coding = parsers::coding(format, collective, arguments.datatype)?;
        let (algorithm, chosen_by) = match arguments.algorithm.clone() {
            forced if let Some(choice) = selection.choose_for_int8(&query, coding) => {
                if forced.is_some() || file.is_some() {
                    return Err("a call in int8 takes neither --algorithm nor --schedule".into());
                }
                (choice.strategy, Reason::Modelled.name())
            }
            Some(algorithm) if !algorithm.supports(collective) => {
                let able: Vec<_> =
                    ALGORITHMS.iter().filter(|it| it.supports(collective)).map(Algorithm::name).collect();
                return Err(format!("{algorithm} cannot run {collective}; these can: {}", able.join(", ")).into());
            }
            Some(algorithm) => (Strategy::Flat(algorithm), "--algorithm"),
            None if let Some(file) = file => (Strategy::Flat(file), "--schedule"),
            None => {
                let (choice, reason) = selection.choose(
                    &query,
                    task.root,
                    depends_on_order(collective, arguments.datatype, Operation::Sum),
                );
                (choice.strategy, reason.name())
            }
        };
        let candidates = estimates(&selection.placement, &query, coding, &constraints, &algorithm);
        let layout = selection.placement.layout(&algorithm);
        let schedule = |rank| algorithm.compressed_schedule(&Task { rank, ..task }, layout, format);
        let prove = || tutti_plan::verify_schedules(collective, task.root, &Vec::from_iter((0..ranks).map(schedule)));
        let proof = match (&arguments.output, &algorithm) {
            (Some(path), _) => Some(save(path, &task, |task| schedule(task.rank))?),
            (None, Strategy::Flat(flat)) if let Some(proved) = flat.proved() => Some(proved.proof()),
            _ => {
                let proof = (ranks <= MOST_PROVED).then(prove).transpose();
                proof.map_err(|flaw| format!("the schedules of {algorithm} are wrong: {flaw}"))?
            }
        };
        Ok(Self { task, query, cpus, hosts, schedule: schedule(rank), algorithm, chosen_by, candidates, proof })
    }

    fn to_text(&self) -> String {
        let Self { task: Task { collective, ranks, rank, root }, cpus, algorithm, chosen_by, schedule, .. } = self;
        let root = if collective.has_root() { format!(", root {root}") } else { String::new() };
        let hosts = if self.hosts > 1 { format!("{} hosts of ", self.hosts) } else { String::new() };
        let mut text =
            format!("{collective} of {} bytes, {ranks} ranks on {hosts}{cpus} CPUs{root}\n\n", self.query.bytes);
        let mark = format!("<- chosen by {}", chosen_by.replace('_', " "));
        text += &crate::explain::estimates_table("<algorithm", &self.candidates, algorithm, &mark);
        text += &format!("\n{algorithm:#} on rank {rank}: {schedule}\n\n");
        text + &match self.proof {
            Some(proof) => format!("Verified for all {ranks} ranks: {proof}.\n"),
            None => format!("Not verified: the proof is skipped for more than {MOST_PROVED} ranks.\n"),
        }
    }

    fn to_json(&self) -> Value {
        let Task { collective, ranks, rank, root } = self.task;
        let candidates = self.candidates.iter().map(|(name, time)| json!({ "algorithm": name, "time_us": time }));
        let proof = self.proof.map(|Proof { transfers, hops, roundings, quantisations, scratch, .. }| {
            json!({ "transfers": transfers, "hops": hops, "roundings": roundings, "quantisations": quantisations, "scratch": scratch })
        });
        json!({
            "collective": collective.name(),
            "ranks": ranks,
            "hosts": self.hosts,
            "cpus": self.cpus,
            "rank": rank,
            "root": collective.has_root().then_some(root),
            "bytes": self.query.bytes,
            "algorithm": self.algorithm.to_string(),
            "chosen_by": self.chosen_by,
            "candidates": candidates.collect::<Vec<_>>(),
            "schedule": self.schedule.to_string().lines().collect::<Vec<_>>(),
            "verified": proof.is_some(),
            "proof": proof,
        })
    }
}

//! `tutti plan`.

use serde_json::{Value, json};
use tutti_kernels::{DataType, Isa, Kernel, Operation};
use tutti_plan::{ALGORITHMS, Algorithm, Collective, Machine, Proof, Query, Schedule, Task};
use tutti_settings::Settings;

use crate::{Result, output, words};

/// The proof's time and memory grow with the square of the ranks; at this many it takes under a second.
const MOST_PROVED: u32 = 256;

/// Print a rank's schedule for a collective, and prove all ranks' schedules together
///
/// The proof runs them on symbolic data. It is skipped, with a note, for more than 256 ranks.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti plan allreduce -n 8
  tutti plan allreduce -n 6 --algorithm ring --rank 2
  tutti plan broadcast -n 64 --bytes 16M --root 5 --json")]
pub struct Arguments {
    /// Such as allreduce, reduce_scatter or barrier
    #[arg(value_parser = words::collective)]
    collective: Collective,
    /// How many ranks take part
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    ranks: u32,
    /// The algorithm [default: the `algorithm` setting, or else the cost model's choice]
    #[arg(long, value_parser = words::algorithm)]
    algorithm: Option<&'static Algorithm>,
    /// The size of the larger buffer, for the cost model
    #[arg(long, value_name = "SIZE", value_parser = words::size, default_value = "1M")]
    bytes: usize,
    /// The element type, for the cost model
    #[arg(short = 'd', long, value_name = "TYPE", value_parser = words::data_type, default_value = "f32")]
    datatype: DataType,
    /// The CPUs that the ranks share, for the cost model [default: one for each rank]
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
    algorithm: &'static Algorithm,
    chosen_by: &'static str,
    /// Names and microseconds, the cheapest first.
    candidates: Vec<(&'static str, f64)>,
    schedule: Schedule,
    proof: Option<Proof>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let plan = Plan::new(arguments)?;
    if arguments.json { output::print_json(&plan.to_json()) } else { output::print(&plan.to_text()).map(drop) }
}

impl Plan {
    fn new(arguments: &Arguments) -> Result<Self> {
        let &Arguments { collective, ranks, rank, .. } = arguments;
        if arguments.root.is_some() && !collective.has_root() {
            return Err(format!("--root was given, but {collective} has no root").into());
        }
        let task = Task { collective, ranks, rank, root: arguments.root.unwrap_or(0) };
        for (flag, value) in [("--rank", rank), ("--root", task.root)] {
            if value >= ranks {
                return Err(format!("{flag} is {value}, but the ranks are 0 to {}", ranks - 1).into());
            }
        }

        let sum = Kernel::new(arguments.datatype, Operation::Sum, Isa::Scalar)?;
        let widening = if collective.reduces() { sum.wide_size() / sum.element_size() } else { 1 } as u32;
        let bytes = if collective == Collective::Barrier { 0 } else { arguments.bytes as u64 };
        let (query, cpus) = (Query { collective, ranks, bytes, widening }, arguments.cpus.unwrap_or(ranks));
        let machine = Machine::shared_memory(ranks, cpus);
        let able = ALGORITHMS.iter().filter(|algorithm| algorithm.supports(collective));
        let mut candidates: Vec<_> = able.map(|each| (each.name(), each.cost(&query, &machine) / 1e3)).collect();
        candidates.sort_by(|a, b| a.1.total_cmp(&b.1));

        let (algorithm, chosen_by) = match (arguments.algorithm, Settings::load()?.algorithm.forced(collective)) {
            (Some(algorithm), _) => (algorithm, "--algorithm"),
            (None, Some(algorithm)) => (algorithm, "the algorithm setting"),
            (None, None) => (tutti_plan::select(&query, &machine), "the cost model"),
        };
        if !algorithm.supports(collective) {
            let able: Vec<_> = candidates.iter().map(|(name, _)| *name).collect();
            return Err(format!("{algorithm} cannot run {collective}; these can: {}", able.join(", ")).into());
        }
        let proof = (ranks <= MOST_PROVED).then(|| tutti_plan::verify(algorithm, collective, ranks, task.root));
        let proof = proof.transpose().map_err(|flaw| format!("the schedules of {algorithm} are wrong: {flaw}"))?;
        Ok(Self { task, query, cpus, algorithm, chosen_by, candidates, schedule: algorithm.schedule(&task), proof })
    }

    fn to_text(&self) -> String {
        let Self { task: Task { collective, ranks, rank, root }, cpus, algorithm, chosen_by, schedule, .. } = self;
        let root = if collective.has_root() { format!(", root {root}") } else { String::new() };
        let mut text = format!("{collective} of {} bytes, {ranks} ranks on {cpus} CPUs{root}\n\n", self.query.bytes);
        text += &format!("{:22}{:>14}\n", "algorithm", "estimate (us)");
        for (name, time) in &self.candidates {
            let mark = if *name == algorithm.name() { format!("  <- chosen by {chosen_by}") } else { String::new() };
            text += &format!("{name:22}{time:14.2}{mark}\n");
        }
        text += &format!("\n{algorithm} on rank {rank}: {schedule}\n\n");
        text + &match self.proof {
            Some(proof) => format!("Verified for all {ranks} ranks: {proof}.\n"),
            None => format!("Not verified: the proof is skipped for more than {MOST_PROVED} ranks.\n"),
        }
    }

    fn to_json(&self) -> Value {
        let Task { collective, ranks, rank, root } = self.task;
        let candidates = self.candidates.iter().map(|(name, time)| json!({ "algorithm": name, "time_us": time }));
        let proof = self.proof.map(|Proof { transfers, hops, roundings, scratch, .. }| {
            json!({ "transfers": transfers, "hops": hops, "roundings": roundings, "scratch": scratch })
        });
        json!({
            "collective": collective.name(),
            "ranks": ranks,
            "cpus": self.cpus,
            "rank": rank,
            "root": collective.has_root().then_some(root),
            "bytes": self.query.bytes,
            "algorithm": self.algorithm.name(),
            "chosen_by": self.chosen_by,
            "candidates": candidates.collect::<Vec<_>>(),
            "schedule": self.schedule.to_string().lines().collect::<Vec<_>>(),
            "verified": proof.is_some(),
            "proof": proof,
        })
    }
}

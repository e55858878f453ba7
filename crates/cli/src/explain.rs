//! `tutti explain`.

use std::process::ExitCode;
use std::sync::Arc;
use tutti_plan::{Choice, Coding, Reason};
use tutti_sys::text::table;

use serde_json::{Value, json};
use tutti_plan::{Collective, Constraints, Placement, Query, Strategy};
use tutti_reduce::{DataType, Isa, Kernel, Operation};
use tutti_runtime::{Call, Communicator, Selection, Settings, depends_on_order, expected_network, find_tuning};
use tutti_settings::{Links, short_size};

use crate::relaunch::{check_table, cpus_here, relaunch};
use crate::{Result, output, parsers};

/// The overview follows a collective up to this size.
const LARGEST_SHOWN: u64 = 1 << 32;

/// Say which algorithm a call gets and why, and by which links it reaches each rank
///
/// With -n it starts the ranks, and with --hosts it imagines them. Otherwise it joins the job in the environment.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti explain allreduce -n 4
  tutti explain allreduce -n 4 --bytes 16M -d bf16
  tutti explain broadcast --hosts 32x8 --bytes 1M --json
  mpirun tutti explain allgather --bytes 64k --rank 3")]
pub struct Arguments {
    /// Such as allreduce, reduce_scatter or barrier
    #[arg(value_parser = parsers::collective)]
    collective: Collective,
    /// The size of the larger buffer [default: an overview of all sizes]
    #[arg(long, value_name = "SIZE", value_parser = parsers::size)]
    bytes: Option<usize>,
    /// The element type
    #[arg(short = 'd', long, value_name = "TYPE", value_parser = parsers::data_type, default_value = "f32")]
    datatype: DataType,
    /// The operation of a reduction
    #[arg(short = 'o', long, value_parser = parsers::operation, default_value = "sum")]
    op: Operation,
    /// Start this many ranks, each on its own CPU if there are enough
    #[arg(short = 'n', long, value_parser = parsers::local_ranks)]
    ranks: Option<u32>,
    /// Start nothing, and take each rank's host from this: such as 0,0,1,1, or hosts x ranks per host, such as 32x4
    #[arg(long, value_parser = parsers::hosts, conflicts_with = "ranks")]
    hosts: Option<parsers::Hosts>,
    /// The network paths of each of those hosts
    #[arg(long, requires = "hosts", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    rails: u32,
    /// The CPUs of each of those hosts [default: as many as here]
    #[arg(long, requires = "hosts", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Whose links to show; that rank prints
    #[arg(long, default_value_t = 0, conflicts_with = "hosts")]
    rank: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Marks the ranks that -n starts.
    #[arg(long, hide = true)]
    launched: bool,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    arguments.element()?;
    if let Some(ranks) = arguments.ranks.filter(|_| !arguments.launched) {
        arguments.check_rank(ranks as usize)?;
        check_table()?;
        return relaunch(ranks);
    }
    let settings = Settings::load()?;
    if let Some(parsers::Hosts(labels)) = &arguments.hosts {
        let cpus = arguments.cpus.unwrap_or_else(cpus_here);
        let selection = imagine(Placement::new(&[labels], cpus, arguments.rails)?, settings)?;
        return Account::new(arguments, &selection, None)?.print().map(|()| ExitCode::SUCCESS);
    }
    let comm = Communicator::from_env(&settings)?;
    arguments.check_rank(comm.size())?;
    let printed =
        (comm.rank() == arguments.rank).then(|| Account::new(arguments, comm.selection(), Some(&comm))?.print());
    // The others stay until the rank has looked at its links to them.
    // SAFETY: a barrier has no buffers.
    unsafe { comm.run(&Call::new(Collective::Barrier, DataType::U8, Operation::Sum, 0)) }?;
    printed.transpose().map(|_| ExitCode::SUCCESS)
}

/// Each strategy's name and estimate, with `mark` beside the `chosen` one.
pub fn estimates_table(heading: &str, estimates: &[(String, f64)], chosen: &Strategy, mark: &str) -> String {
    let cells = |(name, time): &(String, f64)| {
        [name.clone(), format!("{time:.2}"), if *name == chosen.to_string() { mark.into() } else { String::new() }]
    };
    table(&[heading, "estimate (us)", "<"], estimates.iter().map(cells))
}

/// The choices of a job that would run here with these settings.
pub fn imagine(placement: Placement, settings: Settings) -> Result<Selection> {
    let network = if placement.hosts() > 1 { expected_network(&settings) } else { Links::of("shm") };
    let tuning = find_tuning(&settings)?;
    Ok(Selection::new(placement, network, Arc::new(settings), tuning))
}

/// The names and microseconds of the chosen strategy and its rivals, the cheapest first.
pub fn estimates(
    placement: &Placement,
    query: &Query,
    coding: Coding,
    constraints: &Constraints,
    chosen: &Strategy,
) -> Vec<(String, f64)> {
    // In int8 most of the candidates cannot run.
    let has_rivals = placement.choose_for_int8(query, coding).is_none();
    let rivals = placement.candidates(query, constraints).filter(|rival| has_rivals && rival != chosen);
    let priced = |it: Strategy| (it.to_string(), placement.compressed_cost(&it, query, coding) / 1e3);
    let mut all: Vec<_> = [chosen.clone()].into_iter().chain(rivals).map(priced).collect();
    all.sort_by(|a, b| a.1.total_cmp(&b.1));
    all
}

impl Arguments {
    fn check_rank(&self, ranks: usize) -> Result<()> {
        if self.rank < ranks {
            Ok(())
        } else {
            Err(format!("--rank is {}, but the ranks are 0 to {}", self.rank, ranks - 1).into())
        }
    }

    /// The bytes of an element, and how many times as many a running result has.
    fn element(&self) -> Result<(usize, u32)> {
        if !self.collective.reduces() {
            return Ok((self.datatype.size(), 1));
        }
        let kernel = Kernel::new(self.datatype, self.op, Isa::Scalar)?;
        Ok((kernel.element_size(), kernel.widening()))
    }
}

struct Account<'a> {
    arguments: &'a Arguments,
    selection: &'a Selection,
    /// The call, or for an overview the least call.
    query: Query,
    order_matters: bool,
    /// Known where there is a job and a size.
    run: Option<tutti_runtime::Explanation>,
    /// Each peer with its transport and the details.
    links: Vec<(usize, &'static str, String)>,
}

impl<'a> Account<'a> {
    fn new(arguments: &'a Arguments, selection: &'a Selection, comm: Option<&Communicator>) -> Result<Self> {
        let &Arguments { collective, datatype, op, .. } = arguments;
        let ranks = selection.placement.ranks();
        let (element, widening) = arguments.element()?;
        // As `tutti bench` does, it rounds down to whole blocks but not to nothing.
        let unit = element * if collective.has_blocks() { ranks as usize } else { 1 };
        let asked = arguments.bytes.filter(|_| !matches!(collective, Collective::Barrier | Collective::Alltoallv));
        let count = asked.map_or(0, |bytes| (bytes / unit).max(bytes.min(1)));
        let query = Query { collective, ranks, bytes: (count * unit) as u64, widening };

        let asks = comm.filter(|_| !collective.has_counts() && (asked.is_some() || collective == Collective::Barrier));
        let run = asks.map(|comm| comm.explain(&Call::new(collective, datatype, op, count))).transpose()?;
        let link = |peer| comm?.link(peer).map(|(transport, detail)| (peer, transport, detail));
        let links = (0..comm.map_or(0, Communicator::size)).filter_map(link).collect();
        Ok(Self { arguments, selection, query, order_matters: depends_on_order(collective, datatype, op), run, links })
    }

    fn print(&self) -> Result<()> {
        if self.arguments.json { output::print_json(&self.to_json()) } else { output::print(&self.to_text()).map(drop) }
    }

    fn is_overview(&self) -> bool {
        self.arguments.bytes.is_none() && !matches!(self.query.collective, Collective::Barrier | Collective::Alltoallv)
    }

    /// The first size of each range with one choice: a power of two, or the start of a rule.
    fn ranges(&self) -> Vec<(Query, Choice, Reason)> {
        let starts = self.selection.table().into_iter().flat_map(|table| table.rules()).map(|rule| rule.from);
        let mut sizes: Vec<u64> = starts.chain([0]).chain((0..=LARGEST_SHOWN.ilog2()).map(|bits| 1 << bits)).collect();
        sizes.sort_unstable();
        let choose = |bytes| {
            let query = Query { bytes, ..self.query };
            let (choice, reason) = self.selection.choose(&query, 0, self.order_matters);
            (query, choice, reason)
        };
        let mut ranges: Vec<_> = sizes.into_iter().map(choose).collect();
        ranges.dedup_by_key(|(query, choice, reason)| (choice.clone(), *reason, self.line(query, *reason)));
        ranges
    }

    /// The line of the table's rule, if that decided the call.
    fn line(&self, query: &Query, reason: Reason) -> Option<usize> {
        self.selection.rule(query, self.order_matters).filter(|_| reason == Reason::Tuned).map(|rule| rule.line)
    }

    fn candidates(&self, chosen: &Choice) -> Vec<(String, f64)> {
        estimates(&self.selection.placement, &self.query, Coding::PLAIN, &Constraints::default(), &chosen.strategy)
    }

    fn is_used(&self, peer: usize) -> Option<bool> {
        self.run.as_ref().map(|run| run.peers.binary_search(&peer).is_ok())
    }

    fn to_text(&self) -> String {
        let Arguments { collective, datatype, op, rank, .. } = *self.arguments;
        let what = match collective {
            Collective::Barrier => String::new(),
            _ if self.is_overview() || collective == Collective::Alltoallv => format!(" of {datatype}"),
            _ => format!(" of {} bytes of {datatype}", self.query.bytes),
        };
        let op = if collective.reduces() { format!(", {op},") } else { String::new() };
        let mut text = format!("{collective}{what}{op} among {}\n\n", self.selection.key(collective));
        text += &if self.is_overview() { self.overview() } else { self.one_call() };
        if self.query.ranks == 1 && self.arguments.ranks.is_none() && self.arguments.hosts.is_none() {
            text += "\nThis process is a job of one rank. Give -n or --hosts, or start it under a launcher.\n";
        }
        if !self.links.is_empty() {
            text += &format!("\nlinks of rank {rank}\n");
        }
        let alike = |a: &(usize, &str, String), b: &(usize, &str, String)| {
            (a.0 + 1, a.1, &a.2, self.is_used(a.0)) == (b.0, b.1, &b.2, self.is_used(b.0))
        };
        for run in self.links.chunk_by(alike) {
            let (first, transport, detail) = &run[0];
            let peers = if run.len() == 1 {
                format!("rank {first}")
            } else {
                format!("ranks {first}-{}", first + run.len() - 1)
            };
            let idle = if self.is_used(*first) == Some(false) { " (not used by this call)" } else { "" };
            text += &format!("  {peers:14}{transport}, {detail}{idle}\n");
        }
        text
    }

    fn overview(&self) -> String {
        let cells = |(query, choice, _): (Query, Choice, Reason)| {
            let why = self.selection.why(&query, 0, self.order_matters);
            [short_size(query.bytes), choice.strategy.to_string(), segment(choice.segment), why]
        };
        table(&["from", "<algorithm", "<segment", "<because"], self.ranges().into_iter().map(cells))
    }

    fn one_call(&self) -> String {
        let (choice, _) = self.selection.choose(&self.query, 0, self.order_matters);
        let why = self.selection.why(&self.query, 0, self.order_matters);
        let mut text =
            format!("runs      {:#}\nbecause   {why}\nsegment   {}", choice.strategy, segment(choice.segment));
        if let Some(run) = &self.run {
            text += &format!(", which makes {}", run.segments);
            if run.trial_calls > 0 {
                text += &format!("\ncopies    whichever way is fastest in {} of the program's calls", run.trial_calls);
            }
        }
        text + "\n\n" + &estimates_table("<by the cost model", &self.candidates(&choice), &choice.strategy, "<- runs")
    }

    fn describe(&self, query: &Query, choice: &Choice, reason: Reason) -> Value {
        let size = if self.is_overview() { "from" } else { "bytes" };
        json!({
            size: query.bytes,
            "algorithm": choice.strategy.to_string(),
            "segment": choice.segment,
            "chosen_by": reason.name(),
            "line": self.line(query, reason),
            "why": self.selection.why(query, 0, self.order_matters),
        })
    }

    fn to_json(&self) -> Value {
        let mut all = if self.is_overview() {
            let ranges =
                self.ranges().into_iter().map(|(query, choice, reason)| self.describe(&query, &choice, reason));
            json!({ "ranges": ranges.collect::<Vec<_>>() })
        } else {
            let (choice, reason) = self.selection.choose(&self.query, 0, self.order_matters);
            let mut call = self.describe(&self.query, &choice, reason);
            let candidate = |(name, time)| json!({ "algorithm": name, "time_us": time });
            call["candidates"] = self.candidates(&choice).into_iter().map(candidate).collect();
            call["segments"] = json!(self.run.as_ref().map(|run| run.segments));
            call
        };
        let link = |(peer, transport, detail): &(usize, &str, String)| {
            let used = self.is_used(*peer);
            json!({ "rank": peer, "transport": transport, "detail": detail, "used": used })
        };
        let key = self.selection.key(self.query.collective);
        for (name, value) in [
            ("collective", json!(key.collective.name())),
            ("ranks", json!(self.query.ranks)),
            ("hosts", json!(key.hosts)),
            ("ranks_per_host", json!(key.ranks_per_host)),
            ("cpus", json!(key.cpus)),
            ("table", json!(self.selection.table().map(|table| table.path.to_string_lossy()))),
            ("links", json!(key.links.map(|links| links.to_string()))),
            ("peers", self.links.iter().map(link).collect()),
        ] {
            all[name] = value;
        }
        all
    }
}

pub fn segment(bytes: Option<usize>) -> String {
    bytes.map_or("auto".into(), |bytes| short_size(bytes as u64))
}

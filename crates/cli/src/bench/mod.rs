//! `tutti bench`: which cases to run, and on which ranks.

pub mod case;
mod gpu;
mod measure;
pub mod memory;
mod report;
mod threads;
pub mod values;

use std::process::ExitCode;

use clap::value_parser;
use tutti_plan::Collective;
use tutti_reduce::{DataType, Isa, Kernel, Operation};
use tutti_runtime::{Communicator, Settings};

use crate::relaunch::{check_table, relaunch};
use crate::{Result, output, parsers};
use case::{Case, Pattern};
use measure::Bench;
use report::Report;

/// Time a collective over a range of sizes, and check its results
///
/// The columns and the short flags are those of nccl-tests, except that -n counts ranks. A wrong result fails the
/// command.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti bench allreduce -n 2
  tutti bench allgather -n 4 -b 1k -e 64M -f 4 --json
  tutti bench reduce -n 3 -d all -o all -r all -b 4k -e 4k
  tutti bench allreduce -n 2 --device cuda --threads -e 256M
  TUTTI_ALGORITHM=ring tutti run -n 4 tutti bench allreduce -d bf16")]
pub struct Arguments {
    /// Any collective, such as allreduce, alltoallv or barrier; or sendrecv
    #[arg(value_name = "COLLECTIVE", value_parser = Pattern::parse)]
    pattern: Pattern,
    /// Start this many ranks, each on its own CPU if there are enough [default: join the job in the environment]
    #[arg(short = 'n', long, value_parser = parsers::local_ranks)]
    ranks: Option<u32>,
    /// Make those ranks threads of one process
    #[arg(long, requires = "ranks")]
    threads: bool,
    /// Where the buffers are. A host's ranks take its GPUs in turn
    #[arg(long, value_enum, default_value_t = Processor::Cpu)]
    device: Processor,
    #[command(flatten)]
    sizes: parsers::Sizes<2>,
    /// The element type, or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "f32")]
    #[arg(value_parser = |text: &str| Pick::parse(text, parsers::data_type))]
    datatype: Pick<DataType>,
    /// The operation of a reduction, or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = |text: &str| Pick::parse(text, parsers::operation))]
    op: Pick<Operation>,
    /// The root where there is one, or all
    #[arg(short = 'r', long, default_value = "0", value_parser = |text: &str| Pick::parse(text, parsers::rank))]
    root: Pick<usize>,
    /// Timed calls for each figure [default: 1000, falling to 20 as sizes grow]
    #[arg(long, value_name = "CALLS", value_parser = value_parser!(u32).range(1..))]
    iters: Option<u32>,
    /// Calls before the timed ones [default: half as many]
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "CALLS")]
    warmup_iters: Option<u32>,
    /// Calls whose results are checked, each on fresh data
    #[arg(short = 'c', long, value_name = "CALLS", default_value_t = 1)]
    check: u32,
    /// Take the buffers from the library's allocator, not from the heap
    #[arg(long)]
    library_buffers: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Marks the ranks that -n starts.
    #[arg(long, hide = true)]
    launched: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Processor {
    Cpu,
    Cuda,
}

/// One value, or `all`.
#[derive(Clone, Copy)]
struct Pick<T>(Option<T>);

impl<T: Copy> Pick<T> {
    fn parse(text: &str, one: impl Fn(&str) -> Result<T, String>) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("all") { Ok(Self(None)) } else { one(text).map(|value| Self(Some(value))) }
    }

    fn out_of(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        self.0.map_or_else(|| all.into_iter().collect(), |one| vec![one])
    }
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.is_cuda() && arguments.library_buffers {
        return Err("--library-buffers is host memory, so it cannot go with --device cuda".into());
    }
    if arguments.is_cuda() && arguments.pattern.is(Collective::has_counts) {
        return Err(format!("{} does not run on GPUs", arguments.pattern.name()).into());
    }
    match arguments.ranks {
        Some(ranks) if arguments.threads => threads::run(ranks as usize, |comm| take_part(arguments, comm)),
        Some(ranks) if !arguments.launched => launch(arguments, ranks),
        _ => take_part(arguments, &Communicator::from_env(&Settings::load()?)?),
    }
}

fn launch(arguments: &Arguments, ranks: u32) -> Result<ExitCode> {
    arguments.cases(ranks as usize)?;
    check_table()?;
    relaunch(ranks)
}

fn take_part(arguments: &Arguments, comm: &Communicator) -> Result<ExitCode> {
    let cases = arguments.cases(comm.size())?;
    let mut bench = Bench::new(comm, arguments, &cases)?;
    let mut report = (comm.rank() == 0).then(|| Report::new(arguments, comm.size()));
    let mut wrong = 0;
    for case in &cases {
        let row = bench.measure(case)?;
        wrong += row.wrong();
        let unread = report.as_mut().map(|report| report.add(&row)).transpose()? == Some(false);
        // All ranks stop together when the output is closed, so that none finds its peer gone.
        if bench.total(f64::from(unread))? > 0.0 {
            break;
        }
    }
    if let Some(report) = report {
        report.finish(wrong)?;
        if wrong > 0 {
            output::tell(format_args!("{wrong} elements of the results were wrong"));
        }
    }
    // A rank that failed sooner would have its launcher end rank 0 in the middle of the report.
    bench.total(0.0)?;
    Ok(if wrong > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Arguments {
    fn is_cuda(&self) -> bool {
        self.device == Processor::Cuda
    }

    /// The pairs of type and operation. `all` leaves out those that do not exist, but a pair that is named must.
    fn arithmetic(&self) -> Result<Vec<(DataType, Operation)>> {
        let operations = if self.pattern.is(Collective::reduces) { self.op } else { Pick(Some(Operation::Sum)) };
        let mut pairs = Vec::new();
        let mut refusal = None;
        for data_type in self.datatype.out_of(DataType::ALL) {
            for operation in operations.out_of(Operation::ALL) {
                match Kernel::new(data_type, operation, Isa::Scalar) {
                    Ok(_) if self.is_cuda() && matches!(operation, Operation::MinLoc | Operation::MaxLoc) => {
                        refusal = Some(format!("{operation} does not run on GPUs"));
                    }
                    Ok(_) => pairs.push((data_type, operation)),
                    Err(unsupported) => refusal = Some(unsupported.to_string()),
                }
            }
        }
        refusal.filter(|_| pairs.is_empty()).map_or(Ok(pairs), |unsupported| Err(unsupported.into()))
    }

    fn cases(&self, ranks: usize) -> Result<Vec<Case>> {
        let roots = if self.pattern.is(Collective::has_root) { self.root.out_of(0..ranks) } else { vec![0] };
        if let Some(root) = roots.iter().find(|&&root| root >= ranks) {
            return Err(format!("-r is {root}, but the ranks are 0 to {}", ranks - 1).into());
        }
        let sizes = self.sizes.list()?;
        let mut cases = Vec::new();
        for (data_type, operation) in self.arithmetic()? {
            for &root in &roots {
                let empty = Case { pattern: self.pattern, data_type, operation, root, ranks, count: 0 };
                cases.extend(sizes.iter().map(|&bytes| empty.sized(bytes)));
            }
        }
        // Sizes below one element for each block round up to the same case.
        cases.dedup();
        Ok(cases)
    }
}

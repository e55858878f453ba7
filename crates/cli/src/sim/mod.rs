//! `tutti sim`: predictions for clusters that need not exist.

mod collective;
mod fit;
mod heading;
mod setting;
mod shape;
mod sweep;
mod training;
mod versus;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use clap::{Args, Subcommand};

use crate::Result;

/// Predict a collective or a training step on a cluster of any size
#[derive(Args)]
#[command(after_help = EXAMPLES, mut_subcommands = with_examples)]
pub struct Arguments {
    #[command(subcommand)]
    question: Question,
}

const EXAMPLES: &str = "\
Examples:
  tutti sim collective allreduce --gpu h100 --nodes 16384 --sizes 1M,1G
  tutti sim collective alltoall --gpu h100 --nodes 32 --as nccl --fidelity flow --routing hashed
  tutti sim workload gpt.txt --gpu h100 --gpus 1024 --html report.html
  tutti sim model llama3-70b --gpu h100 --gpus 1024 --tp 8 --pp 4 --slow-rank 7:1.5
  tutti sim model --config config.json --gpu h100 --gpus 512 --tp 8 --pp 4 --as nccl --versus '--gpu b200'
  tutti sim sweep --config config.json --gpu h100 --gpus 16k --global-batch 2k --tokens 15T --as nccl
  tutti sim sweep mixtral-8x7b --gpu b200 --gpus 512
  tutti sim groups --gpu h100 --gpus 64 --tp 8 --pp 2 --rank 9
  tutti sim fit all_reduce_perf.log all_gather_perf.log --nic-gbit 400G -o mine.toml
  tutti sim fit measured/ -o mine.toml";

/// Gives a question those of the examples that are its own.
fn with_examples(question: clap::Command) -> clap::Command {
    let start = format!("  tutti sim {} ", question.get_name());
    let own = Vec::from_iter(EXAMPLES.lines().filter(|line| line.starts_with(&start)));
    question.after_help(format!("Examples:\n{}", own.join("\n")))
}

#[derive(Subcommand)]
enum Question {
    Collective(collective::Collective),
    Groups(collective::Groups),
    Workload(training::File),
    Model(training::Generated),
    Sweep(sweep::Sweep),
    Fit(fit::Fit),
}

pub fn main(arguments: &Arguments) -> Result<()> {
    match &arguments.question {
        Question::Collective(question) => question.answer(),
        Question::Groups(question) => question.answer(),
        Question::Workload(question) => question.answer(),
        Question::Model(question) => question.answer(),
        Question::Sweep(question) => question.answer(),
        Question::Fit(question) => question.answer(),
    }
}

fn save(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let saved = File::create(path).map(BufWriter::new).and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
    saved.map_err(|cause| format!("cannot write {}: {cause}", path.display()).into())
}

/// Says how far a long run has come, every two seconds.
fn progress(task: &str, done: f64) {
    use std::time::Instant;
    static LAST: std::sync::Mutex<Option<Instant>> = std::sync::Mutex::new(None);
    let Ok(mut last) = LAST.lock() else { return };
    if last.get_or_insert_with(Instant::now).elapsed().as_secs() >= 2 {
        *last = Some(Instant::now());
        crate::output::tell(format_args!("{task}: {:.0} %", 100.0 * done));
    }
}

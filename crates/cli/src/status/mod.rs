//! `tutti status`.

mod job;
mod json;
mod text;

use std::io::IsTerminal;
use std::time::Duration;

use job::Job;
use tutti_runtime::inspect::{self, ProcessReport, RankReport};

use crate::{Result, output};

/// Show your running jobs on all their hosts: which rank is slow or stuck, and whom the others wait for
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti status
  tutti status 7586c675 --watch
  tutti status 11794 --stacks
  tutti status --json")]
pub struct Arguments {
    /// Only the job with this name, or that of this process of this host
    #[arg(value_name = "JOB_OR_PID")]
    job: Option<String>,
    /// Show it again every two seconds, or after this many
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = "2", value_parser = interval)]
    watch: Option<Duration>,
    /// Also show where the threads of Python programs are
    #[arg(long)]
    stacks: bool,
    /// Give each rank a line and each group a table, however long that gets
    #[arg(long)]
    all: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "it must be from 0.1 to 86400 seconds".into())
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let mut chosen = None;
    loop {
        let local = inspect::local_processes()?;
        for pid in local.unreadable {
            output::tell(format_args!("process {pid} runs another version of Tutti, and is not shown"));
        }
        let mut reports = local.reports;
        if let (Some(wanted), None) = (&arguments.job, &chosen) {
            chosen = Some(choose(wanted, &reports)?);
        }
        let is_chosen = |rank: &RankReport| chosen.as_ref().is_none_or(|jobs| jobs.contains(&rank.job));
        reports.retain(|process| process.ranks.iter().any(is_chosen));
        if reports.is_empty() && chosen.is_some() {
            output::tell(format_args!("the job has ended on this host"));
            return Ok(());
        }
        let shown = Vec::from_iter(reports.iter().flat_map(|it| &it.ranks).filter(|it| is_chosen(it)).map(|it| it.job));
        let reports = inspect::whole_jobs(reports, arguments.stacks);
        let mut jobs = Job::all(&reports);
        jobs.retain(|job| shown.contains(&job.id));

        let text =
            if arguments.json { output::json_text(&json::describe(&jobs)) } else { text::describe(&jobs, arguments) };
        let Some(interval) = arguments.watch else { return output::print(&text).map(drop) };
        let clear_screen = if std::io::stdout().is_terminal() && !arguments.json { "\x1b[H\x1b[2J" } else { "" };
        if !output::print(&format!("{clear_screen}{text}\n"))? {
            return Ok(());
        }
        std::thread::sleep(interval);
    }
}

/// The jobs that the argument stands for.
fn choose(wanted: &str, reports: &[ProcessReport]) -> Result<Vec<u64>> {
    let wanted = wanted.trim();
    let is_wanted = |process: &ProcessReport, job: u64| {
        wanted.parse() == Ok(process.identity.pid) || job::short_id(job).eq_ignore_ascii_case(wanted)
    };
    let jobs =
        reports.iter().flat_map(|process| process.ranks.iter().map(|it| it.job).filter(|&it| is_wanted(process, it)));
    let jobs = Vec::from_iter(jobs);
    if jobs.is_empty() {
        return Err(format!(
            "{wanted:?} is neither a job of yours on this host nor the process id of one of its ranks"
        )
        .into());
    }
    Ok(jobs)
}

//! `tutti trace`.

use std::fmt::Write;
use std::path::PathBuf;

use serde_json::{Value, json};
use tutti_runtime::inspect::{self, JobSummary};
use tutti_sys::text::{plain, table};

use crate::stragglers::{self, ranges};
use crate::{Result, output};

/// How many lines a job's table of calls has.
const MOST_ROWS: usize = 20;

/// Sum up a trace from TUTTI_TRACE: the slow ranks, the time in each call, and the errors
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti trace job.json
  tutti trace host*/job.json --json")]
pub struct Arguments {
    /// The trace, or one from each host
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let mut jobs = Vec::from_iter(inspect::summarise(&arguments.files)?);
    jobs.sort_by(|(_, one), (_, other)| one.span.partial_cmp(&other.span).unwrap_or(std::cmp::Ordering::Equal));
    if arguments.json {
        return output::print_json(&json!({ "jobs": Vec::from_iter(jobs.iter().map(to_json)) }));
    }
    let text = Vec::from_iter(jobs.iter().map(describe)).join("\n");
    output::print(if jobs.is_empty() { "the trace has no calls\n" } else { &text }).map(drop)
}

fn describe((name, job): &(String, JobSummary)) -> String {
    let (start, end) = job.span.unwrap_or_default();
    let mut text = match name.as_str() {
        "" => format!("a job that Tutti 0.1.0 has traced, without delays: {:.2} s\n", end - start),
        _ => format!("job {}: {:.2} s from Unix time {start:.3}\n", plain(name), end - start),
    };
    if !job.identities.is_empty() {
        text += &stragglers::describe(&job.delays.ranking(), |rank| &job.identities[&rank]);
    }
    let mut calls = Vec::from_iter(&job.calls);
    calls.sort_by(|(_, one), (_, other)| {
        other.unfinished.cmp(&one.unfinished).then(other.seconds.total_cmp(&one.seconds))
    });
    let rows = calls.iter().take(MOST_ROWS).map(|((group, call), it)| {
        [plain(group), plain(call), it.ended.to_string(), format!("{:.3}", it.seconds), it.unfinished.to_string()]
    });
    text += &table(&["<group", "<call", "calls of all ranks", "seconds", "unfinished"], rows);
    if calls.len() > MOST_ROWS {
        let _ = writeln!(text, "--json has {} more lines", calls.len() - MOST_ROWS);
    }
    for (error, ranks) in &job.errors {
        let ranks = std::collections::BTreeSet::from_iter(ranks.iter().map(|&rank| rank as u32));
        let _ = writeln!(
            text,
            "error on {} {}:",
            if ranks.len() == 1 { "rank" } else { "ranks" },
            ranges(ranks.into_iter())
        );
        text.extend(error.lines().map(|line| format!("  {}\n", plain(line))));
    }
    text
}

fn to_json((name, job): &(String, JobSummary)) -> Value {
    let calls = job.calls.iter().map(|((group, call), it)| {
        json!({ "group": group, "call": call, "calls": it.ended, "seconds": it.seconds, "unfinished": it.unfinished })
    });
    json!({
        "job": name,
        "start_s": job.span.map(|(start, _)| start),
        "end_s": job.span.map(|(_, end)| end),
        "stragglers": stragglers::to_json(&job.delays.ranking(), |rank| &job.identities[&rank]),
        "calls": Vec::from_iter(calls),
        "errors": Vec::from_iter(job.errors.iter().map(|(error, ranks)| json!({ "error": error, "ranks": ranks }))),
    })
}

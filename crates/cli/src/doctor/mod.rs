//! `tutti doctor`.

mod checks;
mod pair;

use std::process::ExitCode;

use checks::{Finding, Grade};
use serde_json::json;
use tutti_runtime::inspect;
use tutti_settings::Settings;

use crate::{Result, output};

/// Check this host's limits, CPUs, shared memory, interfaces and fabrics, and say what to change
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti doctor
  tutti doctor -n 64 --json
  srun -N 4 tutti doctor -n 8")]
pub struct Arguments {
    /// The ranks that this host is to run [default: one for each CPU]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..=tutti_runtime::MAX_RANKS_A_HOST as u64))]
    ranks: Option<u64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Be the second rank of the trial job, whose id is on standard input
    #[arg(long, hide = true, exclusive = true)]
    second_rank: bool,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.second_rank {
        // The first rank reports any error.
        return Ok(if pair::follow().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let cpus = inspect::allowed_cpus().len() as u64;
    let ranks = arguments.ranks.unwrap_or(cpus);
    let loaded = Settings::load();
    let mut findings = vec![checks::settings(&loaded)];
    let settings = loaded.unwrap_or_default();
    findings.extend(checks::limits(ranks));
    findings.push(checks::cpus(ranks, cpus, inspect::cpu_quota()));
    findings.extend(checks::sharing(&settings, pair::lead()));
    findings.push(checks::interfaces(&settings));
    findings.extend(checks::fabric(&settings));

    let is_fit = findings.iter().all(|finding| finding.grade != Grade::Fail);
    if arguments.json {
        let check = |it: &Finding| json!({ "name": it.name, "status": it.grade.word(), "found": it.found, "remedy": it.remedy });
        output::print_json(
            &json!({ "ok": is_fit, "ranks": ranks, "checks": Vec::from_iter(findings.iter().map(check)) }),
        )?;
    } else {
        let line = |Finding { name, grade, found, remedy }: &Finding| {
            let remedy = remedy.as_ref().map_or(String::new(), |remedy| format!("{:21}-> {remedy}\n", ""));
            format!("{:5} {name:14} {found}\n{remedy}", grade.word())
        };
        output::print(&findings.iter().map(line).collect::<String>())?;
    }
    Ok(if is_fit { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

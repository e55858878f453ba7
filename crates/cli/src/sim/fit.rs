//! Fits the simulator's constants to measured tables.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tutti_sim::fit::Tables;
use tutti_sim::report::Table;

use crate::{Result, output};

/// Fit the physical constants to measured nccl-tests tables
#[derive(Args)]
pub struct Fit {
    /// A folder with index.csv, and a table of bytes and time_us for each run that it lists
    tables: PathBuf,
    /// Write the constants, for --constants
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Score each table by a fit that leaves out its cluster
    #[arg(long)]
    leave_out: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Fit {
    pub fn answer(&self) -> Result<()> {
        let tables = Tables::read(&self.tables)?;
        let constants = tables.fit();
        if let Some(file) = &self.output {
            super::save(file, |out| write!(out, "# Written by `tutti sim fit`.\n{}", constants.to_toml()))?;
        }
        let scores = if self.leave_out { tables.held_out_scores(super::progress) } else { tables.scores(&constants) };
        if self.json {
            return output::print_json(
                &json!({ "leave_out": self.leave_out, "scores": scores, "constants": constants }),
            );
        }
        output::print(&Table::of_scores(&scores).to_string()).map(drop)
    }
}

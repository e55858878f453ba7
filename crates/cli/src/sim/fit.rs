//! Fits the simulator's constants to measurements.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tutti_sim::fit::{Measurements, Setup};
use tutti_sim::report::Table;
use tutti_sim::{Constants, Gpu, Network, Operation, units};

use super::heading::printable;
use crate::{Result, output};

/// Fit the physical constants to the output of nccl-tests, or to measured training steps
#[derive(Args)]
pub struct Fit {
    /// Outputs of nccl-tests, folders of them, folders with an index.csv, or CSV files of a table or of steps
    #[arg(required = true)]
    measurements: Vec<PathBuf>,
    /// Write the constants, for --constants
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Score each table by a fit that leaves out its cluster, and each step by one that leaves out its model
    #[arg(long)]
    leave_out: bool,
    /// Fit nothing, and only score the constants
    #[arg(long, conflicts_with_all = ["output", "leave_out", "from_priors"])]
    check: bool,
    /// Start from these constants [default: the built-in ones]
    #[arg(long, value_name = "FILE")]
    constants: Option<PathBuf>,
    /// Start from round estimates, for all that the measurements can move
    #[arg(long)]
    from_priors: bool,
    /// Of an index.csv, take the runs whose names start like one of these, scored or not
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    setup: Unsaid,
}

#[derive(Args)]
#[command(next_help_heading = "What the files do not say")]
struct Unsaid {
    /// The collective, or its program, as in all_reduce_perf
    #[arg(long, value_parser = Operation::of_test)]
    collective: Option<Operation>,
    /// The kind of GPU
    #[arg(long)]
    gpu: Option<Gpu>,
    /// How many hosts there were
    #[arg(long, value_parser = units::positive)]
    nodes: Option<u32>,
    /// How many ranks each had
    #[arg(long, value_parser = units::positive)]
    gpus_per_node: Option<u32>,
    /// infiniband, roce, efa, slingshot or tcp [default: the GPU's usual one]
    #[arg(long)]
    fabric: Option<Network>,
    /// How many NICs a host has [default: one for each rank]
    #[arg(long, value_parser = units::positive)]
    nics_per_node: Option<u32>,
    /// The rate of each NIC [default: the GPU's usual one]
    #[arg(long, value_parser = units::gbit)]
    nic_gbit: Option<f64>,
    /// What NCCL_ALGO forced
    #[arg(long)]
    algorithm: Option<String>,
}

impl Fit {
    pub fn answer(&self) -> Result<()> {
        let Unsaid { collective, gpu, nodes, gpus_per_node, fabric, nics_per_node, nic_gbit, .. } = self.setup;
        let algorithm = self.setup.algorithm.clone();
        let setup = Setup {
            operation: collective,
            gpu,
            nodes,
            gpus_per_node,
            network: fabric,
            nics_per_node,
            nic_gbit,
            algorithm,
        };
        let measured = Measurements::read(&self.measurements, &setup, &self.only)?;
        let inputs = Vec::from_iter(measured.files.iter().chain(&self.constants).cloned());
        tutti_sim::files::check_outputs(&[("--output", self.output.as_deref())], &inputs)?;
        let given = self.constants.as_deref().map(Constants::read).transpose()?.unwrap_or_default();
        let unfitted = measured.unfitted(&given);
        let start = if self.from_priors { &unfitted } else { &given };
        let constants = if self.check { given.clone() } else { measured.fit(start, super::progress)? };
        if let Some(file) = &self.output {
            super::save(file, |out| write!(out, "# Written by `tutti sim fit`.\n{}", constants.to_toml()))?;
        }
        // The given constants may have seen what is left out.
        let scores = if self.leave_out {
            measured.held_out_scores(&unfitted, super::progress)?
        } else {
            measured.scores(&constants)?
        };
        let mut notes = measured.notes.clone();
        notes.extend(constants.large_changes(&given));
        if self.json {
            return output::print_json(
                &json!({ "leave_out": self.leave_out, "scores": scores, "constants": constants, "notes": notes }),
            );
        }
        let notes: String = notes.iter().map(|note| format!("Note: {}\n", printable(note))).collect();
        output::print(&format!("{}{notes}", Table::of_scores(&scores))).map(drop)
    }
}

//! `tutti topo`: what a machine is made of.

mod graphviz;
mod text;
mod tree;

use std::path::PathBuf;

use serde_json::json;
use tutti_runtime::locality::source;
use tutti_settings::Settings;
use tutti_topology::{Source, Topology};

use crate::run::bind::{self, Target};
use crate::{Result, output, parsers};

/// Show this machine, or a recorded one: CPUs, memory, GPUs, NICs and the paths between them
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti topo
  tutti topo --dot | dot -Tsvg > machine.svg
  tutti topo --nccl-xml ndv5-topo.xml                the file alone
  tutti topo --nccl-xml ndv5-topo.xml --sysroot /    the file laid over this machine
  tutti topo --bind l3 -n 8                          where `tutti run` would put eight ranks")]
pub struct Arguments {
    /// Read the `sys` and `proc` in this directory
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Read an NCCL topology file: alone, or with --sysroot laid over that machine
    #[arg(long, value_name = "FILE")]
    nccl_xml: Option<PathBuf>,
    /// Show every core and every PCI function
    #[arg(long)]
    all: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print a picture as Graphviz text
    #[arg(long, conflicts_with_all = ["json", "bind"])]
    dot: bool,
    /// Print where `tutti run --bind` would put ranks
    #[arg(long, value_name = "TO", ignore_case = true, requires = "ranks", conflicts_with = "all")]
    bind: Option<Target>,
    /// How many ranks to place
    #[arg(short = 'n', long, value_parser = parsers::local_ranks, requires = "bind")]
    ranks: Option<u32>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let source = match (&arguments.sysroot, &arguments.nccl_xml) {
        (None, None) => Some(source(&Settings::load()?)),
        (None, Some(_)) => None,
        (root, file) => Some(Source::new(root.as_ref(), file.as_ref())),
    };
    let is_here = source.as_ref().is_some_and(|source| source.is_live() || arguments.sysroot.is_none());
    let mut machine = match (&source, &arguments.nccl_xml) {
        (Some(source), _) => source.detect()?,
        (None, file) => Topology::from_nccl_xml(file.as_ref().expect("there is no other source"))?,
    };
    // Only a machine with NVIDIA's GPUs is expected to have CUDA.
    if let Some(Err(cause)) = is_here.then(|| machine.ask_cuda())
        && machine.gpus.iter().any(|gpu| gpu.uuid.is_some())
    {
        machine.warnings.push(format!("CUDA's ordinals are unknown: {cause}"));
    }
    if !arguments.json {
        machine.warnings.iter().for_each(|warning| output::tell(format_args!("{warning}")));
    }

    if let Some((target, ranks)) = arguments.bind.zip(arguments.ranks) {
        let places = bind::place(&machine, target, ranks, is_here)?;
        return match arguments.json {
            true => {
                let bindings = Vec::from_iter(places.iter().map(|it| it.to_json(&machine)));
                output::print_json(&json!({ "bindings": bindings }))
            }
            false => output::print(&places.iter().map(|it| it.describe(&machine) + "\n").collect::<String>()).map(drop),
        };
    }
    if arguments.json {
        let mut object = machine.to_json();
        object["kind"] = json!(source.map(|source| source.kind()));
        return output::print_json(&object);
    }
    let tree = tree::of(&machine, arguments.all);
    output::print(&if arguments.dot { graphviz::render(&machine, &tree) } else { text::render(&machine, &tree) })
        .map(drop)
}

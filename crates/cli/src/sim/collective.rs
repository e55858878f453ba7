//! One collective over sizes, and a rank's groups.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tutti_reduce::DataType;
use tutti_sim::report::{self, Curve, Page, Table};
use tutti_sim::{Axis, Operation, Options, Protocol, Simulator, Team, TreeNode};

use super::heading::Heading;
use super::save;
use super::setting::{self, Setting, Sizes};
use crate::{Result, output, parsers};

/// Time one collective at several sizes
#[derive(Args)]
pub struct Collective {
    /// allreduce, allgather, reduce_scatter, alltoall, broadcast, reduce, sendrecv (round a ring) or send
    collective: Operation,
    /// Bytes of the larger buffer, as nccl-tests counts them
    #[arg(long, value_delimiter = ',', value_parser = parsers::size, default_value = "1k,16k,256k,4M,64M,1G")]
    sizes: Vec<usize>,
    /// The elements' type; Tutti sends running sums of narrow floats as f32
    #[arg(short = 'd', long = "datatype", value_parser = parsers::data_type, default_value = "f32")]
    data_type: DataType,
    /// One of Tutti's, or with `--as nccl`: ring, tree, nvls, nvls_tree, collnet_direct, collnet_chain or pat
    #[arg(long)]
    algorithm: Option<String>,
    /// ll, ll128 or simple
    #[arg(long, value_parser = setting::protocol)]
    protocol: Option<Protocol>,
    /// All groups of a kind make the call at once: tensor, data, pipeline, expert or expert_data
    #[arg(long, help_heading = "Groups")]
    group: Option<Axis>,
    #[command(flatten)]
    groups: Sizes,
    #[command(flatten)]
    setting: Setting,
    /// Write a report
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    html: Option<PathBuf>,
    /// Write the last size's flows and their dependencies, as CSV if the name ends in .csv and otherwise as JSON
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    flows: Option<PathBuf>,
    /// Write the last size's flows as a trace for Perfetto
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    trace: Option<PathBuf>,
}

impl Collective {
    pub fn answer(&self) -> Result<()> {
        let operation = self.collective;
        let (cluster, world) = self.setting.cluster(None, self.groups.product())?;
        let groups = match self.group {
            Some(axis) => self.groups.of(world)?.groups(axis, 0..world),
            None if self.groups.product() > 1 => return Err("say with --group which groups make the call".into()),
            None => vec![(0..world).collect()],
        };
        let count = groups.len();
        let ranks = groups[0].len();
        let widening = self.data_type.widening();
        let options =
            Options { algorithm: self.algorithm.clone(), protocol: self.protocol, widening, ..self.setting.options()? };
        let simulator = Simulator::new(&cluster, options)?;
        let team = simulator.team(groups)?;
        self.export(&team)?;
        let points = team.predict_sizes(operation, &Vec::from_iter(self.sizes.iter().map(|&bytes| bytes as u64)))?;
        let links = team.busiest(operation, &points[points.len() - 1])?;

        let title = format!(
            "{operation} among {ranks} ranks{}",
            if count > 1 { format!(", in {count} groups at once") } else { String::new() }
        );
        let heading = Heading { setting: &self.setting, cluster: &cluster, notes: &[], is_step: false };
        let lines = heading.lines();
        let during = format!("the call of {} bytes", points[points.len() - 1].bytes);
        if let Some(file) = &self.html {
            let curve = Curve { name: operation.to_string(), points: points.clone() };
            let page = Page::new(&title, &lines).curves(&[curve]).links(&during, &links).finish();
            save(file, |out| out.write_all(page.as_bytes()))?;
        }
        if self.setting.json {
            let answer = json!({ "collective": operation, "ranks": ranks, "group_count": count, "results": points, "links": links });
            return heading.print_json(answer);
        }
        let busiest = Table::of_links(&links[..links.len().min(4)]);
        let busiest = if links.is_empty() { String::new() } else { format!("\nBusiest links in {during}:\n{busiest}") };
        output::print(&format!("{title}\n{}\n\n{}{busiest}", lines.join("\n"), Table::of_predictions(&points)))
            .map(drop)
    }

    fn export(&self, team: &Team) -> Result<()> {
        if self.flows.is_none() && self.trace.is_none() {
            return Ok(());
        }
        let flows = team.flows(self.collective, self.sizes[self.sizes.len() - 1] as u64)?;
        if let Some(file) = &self.flows {
            let is_csv = file.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv"));
            save(file, |out| if is_csv { report::flows_csv(&flows, out) } else { report::flows_json(&flows, out) })?;
        }
        self.trace.as_ref().map_or(Ok(()), |file| save(file, |out| report::flows_trace(&flows, out)))
    }
}

/// Show a rank's groups, and their ring, tree and NVLS channels
#[derive(Args)]
pub struct Groups {
    /// Whose groups
    #[arg(long, default_value = "0")]
    rank: u32,
    #[command(flatten)]
    groups: Sizes,
    #[command(flatten)]
    setting: Setting,
}

impl Groups {
    pub fn answer(&self) -> Result<()> {
        let rank = self.rank;
        let (cluster, world) = self.setting.cluster(None, self.groups.product())?;
        if rank >= world {
            return Err(format!("there is no rank {rank} among {world}").into());
        }
        let parallelism = self.groups.of(world)?;
        let simulator = Simulator::new(&cluster, self.setting.options()?)?;
        let mut groups = json!({});
        let mut text = format!("rank {rank} of {world}\n");
        for &axis in Axis::ALL {
            let team = simulator.team(vec![parallelism.group(axis, rank).collect()])?;
            let index = parallelism.index(axis, rank);
            let channels = team.channels();
            if self.setting.json {
                groups[axis.name()] = json!({ "ranks": team.ranks(), "index": index, "channels": channels });
                continue;
            }
            text += &format!("\n{axis} group, place {index} of {}: {}\n", team.ranks().len(), listed(team.ranks()));
            for (at, ring) in channels.rings.iter().enumerate().filter(|(_, ring)| ring.len() > 1) {
                text += &format!("  ring {at}: {}\n", listed(ring));
            }
            if team.ranks().len() == 1 {
                continue;
            }
            for (at, tree) in channels.trees.iter().enumerate() {
                text.extend(
                    tree.iter().find(|it| it.rank == rank).map(|own| format!("  tree {at}: {}\n", neighbours(own))),
                );
            }
            let host = |rank: u32| rank / cluster.gpus_per_node();
            for (at, heads) in channels.nvls.iter().enumerate() {
                for head in heads.iter().filter(|it| host(it.rank) == host(rank)) {
                    let beyond = if heads.len() > 1 { format!(", {}", neighbours(head)) } else { String::new() };
                    text += &format!("  nvls {at}: head {}{beyond}\n", head.rank);
                }
            }
        }
        if self.setting.json {
            let heading = Heading { setting: &self.setting, cluster: &cluster, notes: &[], is_step: false };
            return heading.print_json(json!({ "rank": rank, "parallelism": parallelism, "groups": groups }));
        }
        output::print(&text).map(drop)
    }
}

fn neighbours(node: &TreeNode) -> String {
    format!("parent {}, children {}", listed(node.parent.as_slice()), listed(&node.children))
}

fn listed(ranks: &[u32]) -> String {
    let joined = |ranks: &[u32]| ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(" ");
    match ranks.len() {
        0 => "none".into(),
        1..=16 => joined(ranks),
        count => format!("{} ... {}", joined(&ranks[..12]), joined(&ranks[count - 3..])),
    }
}

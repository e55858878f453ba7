//! One collective over sizes, and a rank's groups.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tutti_plan::WireFormat;
use tutti_reduce::DataType;
use tutti_settings::ScheduleFiles;
use tutti_sim::files::Output;
use tutti_sim::report::{self, Curve, Page, Table};
use tutti_sim::{Axis, BusyLink, Operation, Options, Prediction, Protocol, Simulator, Subject, Team, TreeNode, units};

use super::heading::Heading;
use super::save;
use super::setting::{self, Setting, Sizes};
use super::versus::{Question, Versus, command_line};
use crate::{Result, output, parsers};

/// Time one collective at several sizes
#[derive(Args, Clone)]
pub struct Collective {
    /// allreduce, allgather, reduce_scatter, alltoall, broadcast, reduce, sendrecv (round a ring) or send
    #[arg(value_parser = Operation::of_test)]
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
    /// A schedule file, in Tutti's format or MSCCL's, in place of an algorithm
    #[arg(long, value_name = "FILE", conflicts_with = "algorithm")]
    schedule: Option<String>,
    /// plain, lossless or int8: how floats in host memory travel between hosts
    #[arg(long, value_name = "FORMAT", value_parser = parsers::compression, default_value = "plain")]
    compression: WireFormat,
    /// ll, ll128 or simple
    #[arg(long, value_parser = setting::protocol)]
    protocol: Option<Protocol>,
    /// All groups of a kind make the call at once: tensor, data, pipeline, context, expert, expert_data or expert_tensor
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
    #[command(flatten)]
    versus: Versus,
}

/// The sizes on one cluster.
struct Answer {
    title: String,
    cluster: String,
    points: Vec<Prediction>,
    /// For a page, also the powers of two between the sizes.
    plotted: Vec<Prediction>,
    links: Vec<BusyLink>,
    lines: Vec<String>,
    json: Value,
}

impl Question for Collective {
    fn inputs(&self) -> Vec<PathBuf> {
        self.setting.inputs().chain(self.schedule.as_ref().map(PathBuf::from)).collect()
    }

    fn outputs(&self) -> Vec<Output<'_>> {
        vec![("--html", self.html.as_deref()), ("--flows", self.flows.as_deref()), ("--trace", self.trace.as_deref())]
    }
}

impl Collective {
    fn simulate(&self, is_own: bool) -> Result<Answer> {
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
        let schedule = self.schedule.as_ref().map(|path| ScheduleFiles::default().load(path)).transpose()?;
        // The simulator checks the collective.
        let coding = parsers::coding(self.compression, tutti_plan::Collective::Allreduce, self.data_type)?;
        let options = Options { schedule, coding, ..options };
        let simulator = Simulator::new(&cluster, options.clone())?;
        let team = simulator.team(groups)?;
        if is_own {
            self.export(&team)?;
        }
        let asked: Vec<_> = self.sizes.iter().map(|&bytes| bytes as u64).collect();
        let is_between = |bytes: &u64| asked.iter().any(|it| it < bytes) && asked.iter().any(|it| it > bytes);
        let powers = (0..50).map(|power| 1 << power).filter(|bytes| is_between(bytes) && !asked.contains(bytes));
        let sizes: Vec<_> = powers.filter(|_| self.html.is_some()).chain(asked.iter().copied()).collect();
        let plotted = team.predict_sizes(operation, &sizes)?;
        let points = plotted[sizes.len() - asked.len()..].to_vec();
        let links = team.busiest(operation, &points[points.len() - 1])?;

        let at_once = if count > 1 { format!(", in {count} groups at once") } else { String::new() };
        let mut notes = report::rival_notes(operation, &plotted);
        if let Some(axis) = self.group {
            notes.extend(cluster.straddling(self.groups.of(world)?, axis));
        }
        let heading = Heading::new(&self.setting, &cluster, &options, Subject::Call(operation, count, world), &notes);
        let json =
            json!({ "collective": operation, "ranks": ranks, "group_count": count, "results": points, "links": links });
        Ok(Answer {
            title: format!("{operation} among {ranks} ranks{at_once}"),
            cluster: heading.cluster(),
            lines: heading.lines(),
            json: heading.json(json),
            points,
            plotted,
            links,
        })
    }

    pub fn answer(&self) -> Result<()> {
        let healthy = self.setting.healthy().map(|setting| Self { setting, ..self.clone() });
        let cases = self.versus.cases(self, healthy, Self::simulate)?;
        let Answer { title, cluster, points, links, .. } = cases.own();
        let curves = |points: fn(&Answer) -> &Vec<Prediction>| {
            let name = |name: &String| if name.is_empty() { self.collective.to_string() } else { name.clone() };
            Vec::from_iter(
                cases.all.iter().map(|(own, answer)| Curve { name: name(own), points: points(answer).clone() }),
            )
        };
        let both = <[Curve; 2]>::try_from(curves(|answer| &answer.points)).ok().map(|both| Table::of_curves(&both));
        let lines = cases.lines(|answer| &answer.lines);
        let last = &points[points.len() - 1];
        let size = report::size(last.bytes as f64);
        let during = format!("the call of {size}");
        if let Some(file) = &self.html {
            let limit_gb_s = links.first().map(|link| last.busbw_gb_s / link.utilization);
            let page = Page::new(&format!("{title}: {} for {size}", report::time(last.time_us)), cluster);
            let page = both.iter().fold(page, Page::table).table(&Table::of_predictions(points));
            let page = page.basis(&lines, &command_line()).curves(&curves(|answer| &answer.plotted), limit_gb_s);
            save(file, |out| out.write_all(page.links(&during, links).finish().as_bytes()))?;
        }
        if self.setting.json {
            return output::print_json(&cases.json(|answer| &answer.json));
        }
        let mut text = format!("{title}\n{}\n\n{}", lines.join("\n"), Table::of_predictions(points));
        text.extend(both.map(|table| format!("\n{table}")));
        if !links.is_empty() {
            text += &format!("\nBusiest links in {during}:\n{}", Table::of_links(&links[..links.len().min(4)]));
        }
        output::print(&text).map(drop)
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
    #[arg(long, default_value = "0", value_parser = units::count)]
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
            let is_plain = axis == Axis::ExpertTensor && parallelism.size(axis) == parallelism.size(Axis::Tensor);
            if is_plain || (axis == Axis::Context && team.ranks().len() == 1) {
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
            let host = |rank: u32| rank / cluster.gpus_per_domain();
            for (at, heads) in channels.nvls.iter().enumerate() {
                for head in heads.iter().filter(|it| host(it.rank) == host(rank)) {
                    let beyond = if heads.len() > 1 { format!(", {}", neighbours(head)) } else { String::new() };
                    text += &format!("  nvls {at}: head {}{beyond}\n", head.rank);
                }
            }
        }
        if self.setting.json {
            let heading = Heading::new(&self.setting, &cluster, &self.setting.options()?, Subject::Groups, &[]);
            return output::print_json(
                &heading.json(json!({ "rank": rank, "parallelism": parallelism, "groups": groups })),
            );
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

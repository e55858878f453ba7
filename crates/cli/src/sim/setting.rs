//! The flags that all questions share: the cluster, what is wrong with it, and how it is simulated.

use std::path::PathBuf;

use clap::Args;
use tutti_sim::{
    Blueprint, Cluster, Constants, Fidelity, Gpu, Library, Network, Options, Parallelism, Protocol, Routing, Shape,
    units,
};

use crate::{Result, parsers};

/// The flags that a cluster file stands in for.
pub const BUILT: [&str; 13] = [
    "host",
    "nodes",
    "gpus_per_node",
    "nvlink_nodes",
    "nvlink_gbyte",
    "pci_gbyte",
    "nics_per_node",
    "nic_gbit",
    "fabric_shape",
    "leaf_ports",
    "pod_leaves",
    "oversubscription",
    "core_oversubscription",
];

#[derive(Args, Clone)]
#[command(next_help_heading = "Cluster")]
pub struct Setting {
    /// The kind of GPU, in its usual host: a100, h100, h200, h20, b200, gh200, gb200, gb300, or none for ranks in
    /// host memory
    #[arg(long, required_unless_present_any = ["cluster", "host"])]
    gpu: Option<Gpu>,
    /// A cluster file in TOML, or one of SimAI's topology files; flags overrule a cluster file's numbers
    #[arg(long, visible_alias = "topology", value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// Hosts like the one in a file of `tutti topo --json`
    #[arg(long, value_name = "FILE")]
    host: Option<PathBuf>,
    /// How many GPUs take part [default: all]
    #[arg(long, value_parser = units::positive)]
    pub gpus: Option<u32>,
    /// How many hosts there are [default: enough for the GPUs]
    #[arg(long, value_parser = units::count)]
    nodes: Option<u32>,
    /// How many GPUs a host has [default: 4 for gh200, gb200 and gb300, else 8]
    #[arg(long, value_parser = units::count)]
    gpus_per_node: Option<u32>,
    /// The hosts that NVLink joins [default: for gb200 and gb300, equal parts of racks of 72 GPUs; else 1]
    #[arg(long, value_parser = units::count)]
    nvlink_nodes: Option<u32>,
    /// GB/s each way between a GPU and the others of its host [default: the GPU's]
    #[arg(long, value_parser = units::gbyte)]
    nvlink_gbyte: Option<f64>,
    /// GB/s each way between a GPU and its NICs [default: the GPU's]
    #[arg(long, value_parser = units::gbyte)]
    pci_gbyte: Option<f64>,
    /// infiniband, roce, efa, slingshot or tcp
    #[arg(long)]
    fabric: Option<Network>,
    /// How many NICs a host has [default: one for each GPU]
    #[arg(long, value_parser = units::count)]
    nics_per_node: Option<u32>,
    /// The rate of each NIC, as in 400 or 400G [default: 200 for a100 and gh200, 800 for gb300, else 400]
    #[arg(long, value_parser = units::gbit)]
    nic_gbit: Option<f64>,
    /// rail, fat_tree, dual_tor or dual_plane [default: rail]
    #[arg(long)]
    fabric_shape: Option<Shape>,
    /// The most ports down from a leaf [default: 64]
    #[arg(long, value_parser = units::count)]
    leaf_ports: Option<u32>,
    /// The most leaves under the same spines [default: 64]
    #[arg(long, value_parser = units::count)]
    pod_leaves: Option<u32>,
    /// A leaf's rate down over its rate up [default: 1]
    #[arg(long, value_parser = units::ratio)]
    oversubscription: Option<f64>,
    /// The same for a spine, where there are several pods [default: 1]
    #[arg(long, value_parser = units::ratio)]
    core_oversubscription: Option<f64>,
    /// adaptive or hashed [default: adaptive]
    #[arg(long)]
    routing: Option<Routing>,
    /// Keep NCCL from crossing NVLink to send on the receiver's rail
    #[arg(long)]
    no_pxn: bool,
    /// The fabric's switches can reduce, for NCCL
    #[arg(long)]
    collnet: bool,
    /// A GPU that computes and moves data slower, as in 7:1.5
    #[arg(long, value_name = "RANK:FACTOR", value_parser = slow_rank, help_heading = "Faults")]
    pub slow_rank: Vec<(u32, f64)>,
    /// A link with a share of its rate, as in leaf0-spine3:0.5, nic12:25% or gpu3:0.5
    #[arg(long, value_name = "LINK:SHARE", value_parser = degraded, help_heading = "Faults")]
    degrade: Vec<(String, f64)>,
    /// A link, NIC or switch that has failed
    #[arg(long, value_name = "LINK", help_heading = "Faults")]
    fail: Vec<String>,
    /// Whose choices of algorithm, protocol and channels: tutti or nccl
    #[arg(long = "as", default_value = "tutti", help_heading = "Simulation")]
    pub library: Library,
    /// The most thread blocks of Tutti's calls, as TUTTI_GPU_CHANNELS sets it
    #[arg(long, value_parser = units::positive, help_heading = "Simulation")]
    channels: Option<u32>,
    /// analytical, or flow for event-driven flows
    #[arg(long, default_value = "analytical", help_heading = "Simulation")]
    pub fidelity: Fidelity,
    /// A file that `tutti sim fit` wrote [default: those fitted to published tables]
    #[arg(long, value_name = "FILE", help_heading = "Simulation")]
    pub constants: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long, help_heading = "Output")]
    pub json: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Groups")]
pub struct Sizes {
    /// The ranks of a tensor group [default: 1, and a sweep searches it]
    #[arg(long, alias = "tensor", value_parser = units::positive)]
    tp: Option<u32>,
    /// The stages of the pipeline [default: likewise]
    #[arg(long, alias = "pipeline", value_parser = units::positive)]
    pp: Option<u32>,
    /// The ranks of a context group, which share each sample's tokens [default: likewise]
    #[arg(long, alias = "context", value_parser = units::positive)]
    cp: Option<u32>,
    /// The ranks of an expert group; data groups take up the rest [default: likewise]
    #[arg(long, alias = "expert", value_parser = units::positive)]
    ep: Option<u32>,
    /// The ranks that share each expert [default: as many of a tensor group's as leave room for --ep]
    #[arg(long, value_parser = units::positive)]
    pub etp: Option<u32>,
}

impl Sizes {
    /// The tensor, pipeline, context and expert sizes.
    pub fn given(&self) -> [Option<u32>; 4] {
        [self.tp, self.pp, self.cp, self.ep]
    }

    /// The ranks that have room for all groups.
    pub fn product(&self) -> u32 {
        let [tensor, stages, context, expert] = self.given().map(|size| size.unwrap_or(1));
        let for_attention = tensor.saturating_mul(context);
        let for_experts = self.etp.unwrap_or(tensor).saturating_mul(expert);
        let common = greatest_common_divisor(for_attention, for_experts);
        (for_attention / common).saturating_mul(for_experts).saturating_mul(stages)
    }

    pub fn of(&self, world: u32) -> Result<Parallelism> {
        Ok(Parallelism::folded(world, self.given().map(|size| size.unwrap_or(1)), self.etp)?)
    }
}

fn slow_rank(text: &str) -> Result<(u32, f64), String> {
    let parsed =
        text.split_once(':').and_then(|(rank, factor)| Some((units::count(rank).ok()?, units::ratio(factor).ok()?)));
    parsed.ok_or("give a rank and how many times slower it is, as in 7:1.5".into())
}

fn degraded(text: &str) -> Result<(String, f64), String> {
    let parsed = text.rsplit_once(':').and_then(|(link, share)| Some((link.into(), units::share(share).ok()?)));
    parsed.ok_or("give a link and the share of its rate that is left, as in leaf0-spine3:0.5".into())
}

pub fn protocol(text: &str) -> Result<Protocol, String> {
    let known = Protocol::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(text));
    known.ok_or_else(|| parsers::unknown(text, Protocol::ALL.map(Protocol::name)))
}

impl Setting {
    /// Whether the flags say how large the job is.
    pub fn has_size(&self) -> bool {
        self.gpus.is_some() || self.nodes.is_some() || self.cluster.is_some()
    }

    /// The cluster, and how many of its GPUs take part: what `--gpus` says, or else `stated`, or else all. Left open,
    /// the cluster is the fewest whole hosts that `least` divides.
    pub fn cluster(&self, stated: Option<u32>, least: u32) -> Result<(Cluster, u32)> {
        let wanted = self.gpus.or(stated.filter(|_| self.nodes.is_none()));
        let mut cluster = match &self.cluster {
            Some(file) => self.overruled(Cluster::read(file)?)?,
            None => self.blueprint(wanted, least)?.build()?,
        };
        if self.library == Library::Tutti {
            cluster = cluster.with_separate_hosts()?;
        }
        let world = wanted.unwrap_or(cluster.gpus());
        let gpus = cluster.gpus();
        if world > gpus {
            return Err(
                format!("the job has {world} ranks, but the cluster has {gpus} GPUs; --gpus sets its size").into()
            );
        }
        if self.library != Library::Nccl && (self.collnet || self.no_pxn) {
            return Err("--collnet and --no-pxn need --as nccl: Tutti uses neither CollNet nor PXN".into());
        }
        if let Some(gpu) = self.gpu.filter(|&gpu| gpu != cluster.gpu) {
            let own = std::mem::replace(&mut cluster.gpu, gpu);
            if cluster.blueprint().is_some() {
                return Err(format!(
                    "--gpu is {gpu}, but the cluster file has {own}; leave out the flag, or change the file"
                )
                .into());
            }
            cluster.notes.push(format!("--gpu replaces the file's {own}, but not the rates of its links"));
        }
        cluster.network = self.fabric.unwrap_or(cluster.network);
        cluster.routing = self.routing.unwrap_or(cluster.routing);
        cluster.pxn &= !self.no_pxn;
        cluster.collnet |= self.collnet;
        for &(rank, factor) in &self.slow_rank {
            if rank >= world {
                return Err(format!("there is no rank {rank} among {world}").into());
            }
            cluster.slow_down(rank, factor)?;
        }
        for (link, share) in self.links() {
            if let Some(host) = cluster.host_of(link).filter(|host| host * cluster.gpus_per_node() >= world) {
                return Err(format!("{link} is on host {host}, which has none of the job's {world} ranks").into());
            }
            cluster.degrade(link, share)?;
        }
        Ok((cluster, world))
    }

    fn blueprint(&self, gpus: Option<u32>, least: u32) -> Result<Blueprint> {
        let usual = match &self.host {
            Some(file) => Blueprint::of_host(file, self.gpu)?,
            None => Blueprint::of(self.gpu.ok_or("name the kind of GPU with --gpu")?),
        };
        let gpus_per_node = self.gpus_per_node.unwrap_or(usual.gpus_per_node);
        let each = gpus_per_node.max(1);
        let shared = (1..=each.min(least).min(1024)).rfind(|&it| each.is_multiple_of(it) && least.is_multiple_of(it));
        let nodes = gpus.map_or(least / shared.unwrap_or(1), |gpus| gpus.div_ceil(each));
        Ok(self.with_numbers(Blueprint { nodes, ..usual }))
    }

    /// The cluster of a file, in which the flags overrule the numbers.
    fn overruled(&self, cluster: Cluster) -> Result<Cluster> {
        if self.host.is_some() {
            return Err(
                "--host and --cluster both describe the hosts; name the host's file as `topo` in the cluster file"
                    .into(),
            );
        }
        if let Some(own) = cluster.blueprint() {
            let changed = self.with_numbers(own.clone());
            return Ok(if changed == *own { cluster } else { cluster.rebuilt(&changed)? });
        }
        let counts =
            [self.nodes, self.gpus_per_node, self.nvlink_nodes, self.nics_per_node, self.leaf_ports, self.pod_leaves];
        let rates =
            [self.nvlink_gbyte, self.pci_gbyte, self.nic_gbit, self.oversubscription, self.core_oversubscription];
        if counts.iter().any(Option::is_some) || rates.iter().any(Option::is_some) || self.fabric_shape.is_some() {
            return Err(
                "a SimAI topology lists every link, so flags cannot change its hosts, rates or shape; edit the file"
                    .into(),
            );
        }
        Ok(cluster)
    }

    fn with_numbers(&self, usual: Blueprint) -> Blueprint {
        Blueprint {
            nodes: self.nodes.unwrap_or(usual.nodes),
            gpus_per_node: self.gpus_per_node.unwrap_or(usual.gpus_per_node),
            nvlink_nodes: self.nvlink_nodes.or(usual.nvlink_nodes),
            network: self.fabric.unwrap_or(usual.network),
            nics_per_node: self.nics_per_node.or(usual.nics_per_node),
            nic_gbit: self.nic_gbit.unwrap_or(usual.nic_gbit),
            nvlink_gbyte: self.nvlink_gbyte.unwrap_or(usual.nvlink_gbyte),
            pci_gbyte: self.pci_gbyte.unwrap_or(usual.pci_gbyte),
            shape: self.fabric_shape.unwrap_or(usual.shape),
            leaf_ports: self.leaf_ports.unwrap_or(usual.leaf_ports),
            pod_leaves: self.pod_leaves.unwrap_or(usual.pod_leaves),
            core_oversubscription: self.core_oversubscription.unwrap_or(usual.core_oversubscription),
            oversubscription: self.oversubscription.unwrap_or(usual.oversubscription),
            ..usual
        }
    }

    /// The same for a job of another size.
    pub fn with_gpus(&self, gpus: u32) -> Self {
        Self { gpus: Some(gpus), ..self.clone() }
    }

    /// The files that it reads.
    pub fn inputs(&self) -> impl Iterator<Item = PathBuf> {
        let cluster = self.cluster.iter().flat_map(|file| Cluster::files(file));
        cluster.chain(self.host.clone()).chain(self.constants.clone())
    }

    pub fn options(&self) -> Result<Options> {
        super::progress("starting", 0.0);
        let constants = self.constants.as_deref().map(Constants::read).transpose()?.unwrap_or_default();
        Ok(Options {
            library: self.library,
            fidelity: self.fidelity,
            channels: self.channels,
            constants,
            progress: super::progress,
            ..Options::default()
        })
    }

    /// The same without its faults, if it has any.
    pub fn healthy(&self) -> Option<Self> {
        let has_faults = !self.slow_rank.is_empty() || self.links().next().is_some();
        has_faults.then(|| Self { slow_rank: Vec::new(), degrade: Vec::new(), fail: Vec::new(), ..self.clone() })
    }

    /// Each link with a fault, and the share of its rate that is left.
    pub fn links(&self) -> impl Iterator<Item = (&str, f64)> {
        let degraded = self.degrade.iter().map(|(link, share)| (link.as_str(), *share));
        degraded.chain(self.fail.iter().map(|link| (link.as_str(), 0.0)))
    }
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

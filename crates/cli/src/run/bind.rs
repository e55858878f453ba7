//! Where `--bind` puts each rank.

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tutti_runtime::locality::source;
use tutti_settings::Settings;
use tutti_topology::{Binding, BusId, IdSet, Topology, affinity};

use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Target {
    /// An equal share of the cores, within one NUMA node where there are enough ranks
    Auto,
    /// One core
    Core,
    /// One hardware thread
    #[value(alias = "hwthread")]
    Thread,
    /// The CPUs that share an L3 cache
    #[value(alias = "l3cache")]
    L3,
    /// A NUMA node
    #[value(alias = "node")]
    Numa,
    /// A socket
    #[value(alias = "socket")]
    Package,
    /// The CPUs beside the GPU whose CUDA ordinal is the rank, modulo the number of GPUs
    Gpu,
    /// Whatever the launcher may use
    None,
}

pub struct Place {
    rank: usize,
    pub cpus: IdSet,
    gpu: Option<BusId>,
}

/// This machine, with no more allowed than the launcher's own mask, whatever `sysroot` describes.
pub fn machine(target: Target) -> Result<Topology> {
    let mut machine = detect(target)?;
    machine.allowed.cpus = machine.allowed.cpus.and(&affinity::current());
    Ok(machine)
}

/// CUDA is asked in another process, since the launcher must keep to one thread and hold no GPU.
fn detect(target: Target) -> Result<Topology> {
    let source = source(&Settings::load_from(std::env::vars_os())?.0);
    if target != Target::Gpu {
        return Ok(source.detect_cpus()?);
    }
    let asked = Command::new(std::env::current_exe()?).args(["topo", "--json"]).stderr(Stdio::inherit()).output()?;
    if !asked.status.success() {
        return Err(format!("cannot find the GPUs: `tutti topo` failed with {}", asked.status).into());
    }
    Ok(serde_json::from_slice(&asked.stdout)?)
}

/// A machine that is not here has no CUDA to ask, and its GPUs go in the order of their bus ids.
pub fn place(machine: &Topology, target: Target, ranks: u32, is_here: bool) -> Result<Vec<Place>> {
    let mut gpus: Vec<_> = machine.gpus.iter().filter(|gpu| gpu.ordinal.is_some() || !is_here).collect();
    gpus.sort_by_key(|gpu| gpu.ordinal);
    let gpus: Vec<_> = gpus.iter().map(|gpu| gpu.bus_id).filter(|_| target == Target::Gpu).collect();
    let bind = |binding| machine.bind(&binding, ranks as usize);
    let cpus = match target {
        Target::Auto => bind(Binding::Share)?,
        Target::Core => bind(Binding::Core)?,
        Target::Thread => bind(Binding::Thread)?,
        Target::L3 => bind(Binding::L3)?,
        Target::Numa => bind(Binding::Node)?,
        Target::Package => bind(Binding::Package)?,
        Target::Gpu => bind(Binding::Gpu(gpus.clone()))?,
        Target::None => vec![machine.allowed.cpus.clone(); ranks as usize],
    };
    let place = |(rank, cpus): (usize, _)| Place { rank, cpus, gpu: rank.checked_rem(gpus.len()).map(|at| gpus[at]) };
    Ok(cpus.into_iter().enumerate().map(place).collect())
}

/// A hardware thread for each rank, or nothing if there are too few.
pub fn thread_each(ranks: u32) -> Result<Vec<IdSet>> {
    let machine = machine(Target::Thread)?;
    let is_roomy = machine.allowed.cpus.len() >= ranks as usize;
    Ok(if is_roomy { machine.bind(&Binding::Thread, ranks as usize)? } else { Vec::new() })
}

impl Place {
    pub fn describe(&self, machine: &Topology) -> String {
        let Self { rank, cpus, gpu } = self;
        let named = |what: &str, ids: &IdSet| format!("{what}{} {ids}", if ids.len() == 1 { "" } else { "s" });
        let nodes = Some(machine.nodes_of(cpus)).filter(|nodes| !nodes.is_empty());
        let parts = [
            Some(named("CPU", cpus)),
            nodes.map(|nodes| named("NUMA node", &nodes)),
            gpu.map(|gpu| format!("beside GPU {gpu}")),
        ];
        format!("rank {rank}: {}", Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }

    pub fn to_json(&self, machine: &Topology) -> Value {
        json!({ "rank": self.rank, "cpus": self.cpus, "numa_nodes": machine.nodes_of(&self.cpus), "gpu": self.gpu })
    }
}

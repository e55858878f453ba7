//! Where a machine's description comes from.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::sysfs::cpus::Description;
use crate::sysfs::{Dir, cgroup, cpus, field, nics, nodes, pci};
use crate::{Allowed, Error, IdSet, Result, Topology, affinity, nvidia};

/// Where NVIDIA's daemon describes a virtual machine, and NCCL looks if it is told nothing else.
const DEFAULT_OVERLAY: &str = "var/run/nvidia-topologyd/virtualTopology.xml";

/// A tree with `sys` and `proc` in it, and an NCCL topology file to lay over what they say.
#[derive(Clone, Debug)]
pub struct Source {
    root: Dir,
    overlay: Option<PathBuf>,
}

/// The NUMA node and the L3 cache to which a thread is confined, if it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Locality {
    /// Absent also where the machine has no other node.
    pub node: Option<u32>,
    /// The lowest of the CPUs that share the cache.
    pub l3: Option<u32>,
}

impl Source {
    /// Without a `root`, it is this machine.
    pub fn new(root: Option<impl Into<PathBuf>>, overlay: Option<impl Into<PathBuf>>) -> Self {
        Self { root: Dir(root.map_or("/".into(), Into::into)), overlay: overlay.map(Into::into) }
    }

    /// Whether it is the machine that this process runs on, whose libraries and system calls may then be asked.
    pub fn is_live(&self) -> bool {
        self.root.0 == Path::new("/")
    }

    /// Fails if the root or the topology file that was named cannot be used, whether or not it will be needed.
    pub fn check(&self) -> Result<()> {
        self.check_root()?;
        self.overlay.iter().try_for_each(|path| Topology::from_nccl_xml(path).map(drop))
    }

    /// Fails if the root is plainly not one. A sandbox may hide all of sysfs, so `/` always is.
    fn check_root(&self) -> Result<()> {
        let root = self.root.0.display();
        match self.root.0.read_dir() {
            _ if self.is_live() || self.root.join(cpus::DIRECTORY).exists() => Ok(()),
            Err(cause) => Err(Error::Input(format!("cannot read the directory {root}: {cause}"))),
            Ok(_) => Err(Error::Input(format!(
                "{root} has no {}; name the directory that holds a machine's `sys` and `proc`",
                cpus::DIRECTORY
            ))),
        }
    }

    /// Everything. On this machine that includes what NVML says, but CUDA is not started.
    pub fn detect(&self) -> Result<Topology> {
        let root = &self.root;
        let mut machine = self.detect_cpus()?;
        let description = Description::read(root);
        machine.architecture = self.architecture(&description);
        machine.cpu_model = description.model();
        pci::read(root, pci::all(root), &mut machine);
        pci::read_nvidia_driver(root, &mut machine);
        nics::read(nics::find(root), &mut machine);
        if self.is_live() {
            nvidia::ask_nvml(&mut machine);
        }
        self.overlaid(machine)
    }

    /// Only what the kernel says of packages, nodes, caches and cores, and the process's share of those.
    pub fn detect_cpus(&self) -> Result<Topology> {
        let mut machine = self.outline()?;
        machine.allowed = self.allowed(&machine);
        cpus::read(&self.root, &mut machine);
        Ok(machine)
    }

    /// Only the CPUs and the nodes.
    fn outline(&self) -> Result<Topology> {
        self.check_root()?;
        let mut cpus = cpus::online(&self.root);
        if cpus.is_empty() && self.is_live() {
            cpus = affinity::granted();
        }
        Ok(Topology { numa_nodes: nodes::read(&self.root, &cpus), cpus, ..Topology::default() })
    }

    fn overlaid(&self, mut machine: Topology) -> Result<Topology> {
        let default = || Some(self.root.0.join(DEFAULT_OVERLAY)).filter(|path| path.exists());
        if let Some(path) = self.overlay.clone().or_else(default) {
            machine.overlay(Topology::from_nccl_xml(&path)?, &path);
        }
        Ok(machine)
    }

    fn architecture(&self, description: &Description) -> Option<String> {
        let own = if cfg!(target_arch = "powerpc64") { "ppc64" } else { std::env::consts::ARCH };
        if self.is_live() { Some(own) } else { description.architecture() }.map(String::from)
    }

    fn allowed(&self, machine: &Topology) -> Allowed {
        let status = self.root.text("proc/self/status").unwrap_or_default();
        let listed = |name| field(&status, name).and_then(IdSet::from_list).filter(|set| !set.is_empty());
        let mask = if self.is_live() { Some(affinity::granted()) } else { listed("Cpus_allowed_list") };
        let [set_cpus, set_nodes] = cgroup::cpuset(&self.root);
        let narrow = |all, limits: [Option<IdSet>; 2]| limits.iter().flatten().fold(all, |all, limit| limit.and(&all));
        Allowed {
            // A live mask is within the cpuset already, and is right even where the groups are mounted oddly.
            cpus: narrow(machine.cpus.clone(), [mask, set_cpus.filter(|_| !self.is_live())]),
            numa_nodes: narrow(machine.node_ids(), [listed("Mems_allowed_list"), set_nodes]),
            cpu_quota: self.cpu_quota(),
        }
    }

    /// How many CPUs' worth of time the process's control groups allow, if they set a limit.
    pub fn cpu_quota(&self) -> Option<f64> {
        self.cpu_quota_group().map(|(_, cpus)| cpus)
    }

    /// The same, after a number for the group that sets the limit. Processes with the same number share it.
    pub fn cpu_quota_group(&self) -> Option<(u64, f64)> {
        cgroup::cpu_quota(&self.root)
    }

    /// The same for machines of one kind, whatever their names and a process's share of them, such as
    /// `x86_64-amd-epyc-9654-96-core-processor-25.17-384cpus-2nodes`. It is fit for a file's name.
    pub fn kind(&self) -> String {
        let description = Description::read(&self.root);
        let cpus = cpus::online(&self.root).len();
        let nodes = nodes::online(&self.root).len().max(1);
        let model = description.model().map(|model| model.replace("(R)", "").replace("(TM)", ""));
        let words = [self.architecture(&description), model, description.generation()].into_iter().flatten();
        let text = Vec::from_iter(words).join(" ").to_ascii_lowercase();
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"._".contains(it));
        let mut name = Vec::from_iter(words.filter(|word| !word.trim_matches('.').is_empty())).join("-");
        name.truncate(100);
        let name = if name.is_empty() { "unknown" } else { &name };
        format!("{name}-{cpus}cpus-{nodes}node{}", if nodes == 1 { "" } else { "s" })
    }

    /// Where a thread that may run on `cpus` is. It reads a few small files, so start-up can afford it.
    pub fn locality(&self, cpus: &IdSet) -> Locality {
        let nodes = nodes::online(&self.root);
        let holds = |&node: &u32| cpus.is_within(&nodes::cpus(&self.root, node));
        let sharers = cpus.first().and_then(|cpu| cpus::l3_sharers(&self.root, cpu));
        Locality {
            node: if nodes.len() > 1 { nodes.iter().find(holds) } else { None },
            l3: sharers.filter(|sharers| cpus.is_within(sharers)).and_then(|sharers| sharers.first()),
        }
    }

    /// The network interfaces that have hardware beneath them. It asks nothing of any driver.
    pub fn hardware_interfaces(&self) -> Vec<String> {
        nics::find_interfaces(&self.root).into_iter().map(|found| found.name).collect()
    }

    /// Only the nodes, the NICs that have one of `names`, the calling thread's GPU, and the bridges above those.
    pub fn detect_nics(&self, names: &[&str]) -> Result<Topology> {
        let mut machine = self.outline()?;
        let mut found = nics::find(&self.root);
        found.retain(|found| names.contains(&found.name.as_str()));
        let functions = found.iter().flat_map(|found| found.functions.iter().flatten().copied());
        let gpu = nvidia::gpu_in_use();
        let wanted = functions.chain(names.iter().filter_map(|name| name.parse().ok())).chain(gpu).collect();
        pci::read(&self.root, wanted, &mut machine);
        nics::read(found, &mut machine);
        self.overlaid(machine)
    }
}

impl Topology {
    /// Which of `names` is nearest to the calling thread's GPU or, if it uses none, to its CPUs. A name is an
    /// interface's, an RDMA device's or a bus id. Equally near ones are taken in `turn`.
    pub fn nearest_to_thread(&self, names: &[&str], turn: usize) -> Option<usize> {
        self.nearest_nic(names, nvidia::gpu_in_use(), &affinity::current(), turn)
    }
}

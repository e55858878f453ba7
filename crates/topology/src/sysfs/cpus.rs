//! Packages, cores and caches, and what the processor calls itself.

use std::collections::HashSet;

use super::{Dir, field};
use crate::{Cache, Core, IdSet, Package, Topology};

pub const DIRECTORY: &str = "sys/devices/system/cpu";

pub fn online(root: &Dir) -> IdSet {
    let dir = root.join(DIRECTORY);
    let is_on = |cpu: &u32| dir.number(&format!("cpu{cpu}/online")) != Some(0);
    dir.list("online").unwrap_or_else(|| dir.numbered("cpu").iter().filter(is_on).collect())
}

fn of(root: &Dir, cpu: u32) -> Dir {
    root.join(format!("{DIRECTORY}/cpu{cpu}"))
}

/// Reads each package, core and cache once, at the first of its CPUs.
pub fn read(root: &Dir, machine: &mut Topology) {
    let mut packaged = HashSet::new();
    let mut cored = HashSet::new();
    let mut cached = HashSet::new();
    for cpu in machine.cpus.iter() {
        let dir = of(root, cpu);
        let topology = of(root, cpu).join("topology");
        let online = |set: Option<IdSet>| Some(set?.and(&machine.cpus)).filter(|set| set.contains(cpu));
        // For history's sake, the kernel calls the CPUs of a package its core siblings.
        if !packaged.contains(&cpu)
            && let Some(cpus) = online(topology.set("core_siblings_list", "core_siblings"))
        {
            packaged.extend(cpus.iter());
            machine.packages.push(Package { id: topology.number("physical_package_id"), cpus });
        }
        if !cored.contains(&cpu)
            && let Some(cpus) = online(topology.set("thread_siblings_list", "thread_siblings"))
        {
            cored.extend(cpus.iter());
            machine.cores.push(Core { cpus, capacity: dir.number("cpu_capacity") });
        }
        for index in dir.join("cache").numbered("index").iter() {
            let dir = dir.join(format!("cache/index{index}"));
            if !cached.contains(&(index, cpu))
                && let (Some(level), Some(cpus)) = (dir.number("level"), online(sharers(&dir)))
            {
                cached.extend(cpus.iter().map(|cpu| (index, cpu)));
                let kind = dir.text("type").map(|kind| kind.to_ascii_lowercase());
                let line_bytes = dir.number("coherency_line_size").filter(|&bytes| bytes > 0);
                machine.caches.push(Cache { level, kind, bytes: size(&dir), line_bytes, cpus });
            }
        }
    }
}

fn sharers(cache: &Dir) -> Option<IdSet> {
    cache.set("shared_cpu_list", "shared_cpu_map")
}

fn size(cache: &Dir) -> Option<u64> {
    Some(u64::from(cache.text("size")?.strip_suffix('K')?.parse::<u32>().ok()?) << 10)
}

/// The CPUs that share an L3 cache with `cpu`.
pub fn l3_sharers(root: &Dir, cpu: u32) -> Option<IdSet> {
    // It is the fourth cache, unless the first level is unified or some level is missing.
    let caches = [3, 2, 4, 1, 0].map(|index| of(root, cpu).join(format!("cache/index{index}")));
    sharers(caches.iter().find(|cache| cache.number("level") == Some(3))?)
}

/// The first lines of `/proc/cpuinfo`. The whole is slow to make on a large machine.
pub struct Description(String);

impl Description {
    pub fn read(root: &Dir) -> Self {
        Self(root.head("proc/cpuinfo", 2048).unwrap_or_default())
    }

    fn get(&self, name: &str) -> Option<&str> {
        field(&self.0, name).filter(|value| !value.is_empty())
    }

    /// Each architecture has lines of its own, and a recorded machine has nothing else to go by.
    pub fn architecture(&self) -> Option<&'static str> {
        match () {
            () if self.get("cpu family").is_some() => Some("x86_64"),
            () if self.get("CPU implementer").is_some() => Some("aarch64"),
            () if self.get("cpu").is_some_and(|cpu| cpu.starts_with("POWER")) => Some("ppc64"),
            () => None,
        }
    }

    pub fn model(&self) -> Option<String> {
        let named = self.get("model name").or_else(|| self.get("cpu")?.split(',').next());
        let arm = || Some(format!("implementer {} part {}", self.get("CPU implementer")?, self.get("CPU part")?));
        named.map(|name| Vec::from_iter(name.split_whitespace()).join(" ")).or_else(arm)
    }

    /// What tells generations apart where a hypervisor gives them all one name.
    pub fn generation(&self) -> Option<String> {
        Some(format!("{}.{}", self.get("cpu family")?, self.get("model")?))
    }
}

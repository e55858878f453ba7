//! Made-up machines, as the `sys` and `proc` that their kernels would show.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The bus ids of the stand-in's GPUs, by ordinal.
pub const GPUS: [&str; 4] = ["beef:a0:00.0", "beef:a1:00.0", "beef:a2:00.0", "beef:a3:00.0"];

/// A directory that is removed when this is dropped.
pub struct Tree(tempfile::TempDir);

impl Tree {
    /// Nothing at all.
    pub fn empty() -> Self {
        Self(tempfile::tempdir().expect("there is a temporary directory"))
    }

    /// One node to a package, each with `l3s` caches of `cores` cores. As on x86, a core's other `threads` are
    /// numbered after all first ones.
    pub fn regular(nodes: u32, l3s: u32, cores: u32, threads: u32) -> Self {
        let (tree, all) = (Self::empty(), nodes * l3s * cores);
        let cpus = |core: u32, span: u32| {
            let range = |thread| thread * all + core / span * span;
            Vec::from_iter((0..threads).map(range).map(|first| format!("{first}-{}", first + span - 1))).join(",")
        };
        tree.file("sys/devices/system/cpu/online", format!("0-{}", all * threads - 1));
        for (cpu, core) in (0..all * threads).map(|cpu| (cpu, cpu % all)) {
            let file = |name: &str, text: String| tree.file(&format!("sys/devices/system/cpu/cpu{cpu}/{name}"), text);
            file("topology/physical_package_id", (core / (l3s * cores)).to_string());
            file("topology/core_siblings_list", cpus(core, l3s * cores));
            file("topology/thread_siblings_list", cpus(core, 1));
            for (level, size, span) in [(2, "1024K", 1), (3, "32768K", cores)] {
                file(&format!("cache/index{level}/level"), level.to_string());
                file(&format!("cache/index{level}/size"), size.into());
                file(&format!("cache/index{level}/shared_cpu_list"), cpus(core, span));
            }
        }
        tree.file("sys/devices/system/node/online", format!("0-{}", nodes - 1));
        for node in 0..nodes {
            let file =
                |name: &str, text: String| tree.file(&format!("sys/devices/system/node/node{node}/{name}"), text);
            file("cpulist", cpus(node * l3s * cores, l3s * cores));
            file("distance", Vec::from_iter((0..nodes).map(|to| (10 + 6 * to.abs_diff(node)).to_string())).join(" "));
            file("meminfo", format!("Node {node} MemTotal:       16777216 kB"));
        }
        tree
    }

    /// The root.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    fn prepare(&self, name: &str) -> PathBuf {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().expect("it is under the root")).expect("the directory is ours");
        path
    }

    /// Writes a file that ends in a newline, and returns its path.
    pub fn file(&self, name: &str, text: impl Display) -> PathBuf {
        let path = self.prepare(name);
        std::fs::write(&path, format!("{text}\n")).expect("the directory is ours");
        path
    }

    /// Makes `name` a link to `target`, which is under `sys`.
    pub fn link(&self, name: &str, target: &str) {
        let (path, up) = (self.prepare(name), "../".repeat(name.matches('/').count() - 1));
        _ = std::fs::remove_file(&path);
        std::os::unix::fs::symlink(format!("{up}{target}"), path).expect("the directory is ours");
    }

    /// Adds a PCI function. `chain` has the bus ids from the root complex down to it, with slashes between them.
    pub fn function(&self, chain: &str, class: u32, vendor: u32, node: i32) {
        let (above, bus_id) = chain.rsplit_once('/').unwrap_or(("", chain));
        if !above.is_empty() {
            self.function(above, 0x06_0400, 0x1000, node);
        }
        let dir = format!("devices/pci0000:00/{chain}");
        let files =
            [("class", format!("{class:#08x}")), ("vendor", format!("{vendor:#06x}")), ("numa_node", node.to_string())];
        files.iter().for_each(|(name, text)| _ = self.file(&format!("sys/{dir}/{name}"), text));
        self.link(&format!("sys/bus/pci/devices/{bus_id}"), &dir);
    }

    /// Adds one of NVIDIA's GPUs.
    pub fn gpu(&self, chain: &str, node: i32) {
        self.function(chain, 0x03_0200, 0x10de, node);
    }

    /// Adds a NIC with one interface, which is up.
    pub fn nic(&self, chain: &str, node: i32, name: &str, mbit: i32) {
        self.function(chain, 0x02_0000, 0x15b3, node);
        let dir = format!("devices/pci0000:00/{chain}/net/{name}");
        self.file(&format!("sys/{dir}/speed"), mbit);
        self.file(&format!("sys/{dir}/operstate"), "up");
        self.link(&format!("sys/class/net/{name}"), &dir);
    }
}

//! The tree and the tables that `tutti topo` prints.

use std::collections::BTreeSet;

use tutti_topology::{Counts, PathKind, Topology};

use super::tree::{Item, counted};

pub fn render(machine: &Topology, tree: &Item) -> String {
    let mut lines = vec![tree.label.join(", ")];
    branches(tree, "", &mut lines);
    let sections = [lines, summary(machine), distances(machine), paths(machine)];
    let sections = sections.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n") + "\n");
    Vec::from_iter(sections).join("\n")
}

fn branches(item: &Item, indent: &str, lines: &mut Vec<String>) {
    for (at, child) in item.children.iter().enumerate() {
        let (own, below) = if at + 1 == item.children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        lines.push(format!("{indent}{own}{}", child.label.join(", ")));
        branches(child, &format!("{indent}{below}"), lines);
    }
}

fn summary(machine: &Topology) -> Vec<String> {
    let list = |Counts { packages, numa_nodes, l3_caches, cores, threads }, gpus, nics| {
        let counts = [packages, numa_nodes, l3_caches, cores, threads, gpus, nics];
        let named = counts.into_iter().zip(["package", "NUMA node", "L3 cache", "core", "thread", "GPU", "NIC"]);
        Vec::from_iter(named.filter(|&(count, _)| count > 0).map(|(count, what)| counted(count, what))).join(", ")
    };
    let whole = machine.counts();
    let usable = machine.usable();
    let allowed = &machine.allowed;
    let share =
        || format!("Usable: {}; CPUs {}; memory on nodes {}", list(usable, 0, 0), allowed.cpus, allowed.numa_nodes);
    let quota = allowed.cpu_quota.map(|cpus| format!("Quota: the time of {} CPUs", (cpus * 100.0).round() / 100.0));
    let all = Some(list(whole, machine.gpus.len(), machine.nics.len())).filter(|list| !list.is_empty());
    [all.map(|all| format!("In all: {all}")), (usable != whole).then(share), quota].into_iter().flatten().collect()
}

/// Rows that each start with their name, under a row of `columns`.
fn table(title: &str, columns: Vec<String>, rows: Vec<Vec<String>>) -> Vec<String> {
    let headings: Vec<_> = [String::new()].into_iter().chain(columns).collect();
    [title].into_iter().chain(tutti_sys::text::table(&headings, rows).lines()).map(String::from).collect()
}

fn distances(machine: &Topology) -> Vec<String> {
    let nodes = &machine.numa_nodes;
    let rows =
        nodes.iter().map(|node| Some([node.id].iter().chain(node.distances.as_ref()?).map(u32::to_string).collect()));
    let ids = nodes.iter().map(|node| node.id.to_string()).collect();
    let rows = rows.collect::<Option<_>>().filter(|_| nodes.len() > 1);
    rows.map_or(Vec::new(), |rows| table("Distances between NUMA nodes", ids, rows))
}

fn paths(machine: &Topology) -> Vec<String> {
    let gpus = &machine.gpus;
    let nics = &machine.nics;
    let to_gpus = Vec::from_iter(gpus.iter().map(|gpu| gpus.iter().map(|to| machine.gpu_path(gpu, to)).collect()));
    let to_nics = Vec::from_iter(gpus.iter().map(|gpu| nics.iter().map(|to| machine.nic_path(gpu, to)).collect()));
    let mut lines = Vec::new();
    let mut seen = BTreeSet::new();
    let mut matrix = |what: &str, count: usize, paths: Vec<Vec<Option<PathKind>>>| {
        seen.extend(paths.iter().flatten().copied());
        let name = |path: Option<PathKind>| path.map_or("?".into(), |path| path.to_string());
        let rows = (0..)
            .zip(paths)
            .map(|(at, row)| [format!("GPU{at}")].into_iter().chain(row.into_iter().map(name)).collect());
        let columns = (0..count).map(|at| format!("{what}{at}")).collect();
        lines.extend(table(&format!("Paths from GPUs to {what}s"), columns, rows.collect()));
        lines.push(String::new());
    };
    if gpus.len() > 1 {
        matrix("GPU", gpus.len(), to_gpus);
    }
    if !gpus.is_empty() && !nics.is_empty() {
        matrix("NIC", nics.len(), to_nics);
    }
    let legend = seen.into_iter().map(|path| path.map_or(("?", "a device's NUMA node is unknown"), PathKind::words));
    lines.extend(legend.map(|(name, meaning)| format!("{name:>4}  {meaning}")));
    lines
}

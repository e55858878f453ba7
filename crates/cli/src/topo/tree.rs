//! A machine as a tree of labels, which is then printed or drawn.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use tutti_topology::{BusId, Cache, Core, Function, Gpu, IdSet, LinkEnd, LinkKind, Nic, NumaNode, Topology};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Group,
    Node(u32),
    Cache,
    Cores,
    Pci,
    Gpu(BusId),
    Nic,
}

pub struct Item {
    pub kind: Kind,
    /// A name, and then facts.
    pub label: Vec<String>,
    pub children: Vec<Item>,
    cpus: IdSet,
}

impl Item {
    fn new(kind: Kind, name: String, facts: impl IntoIterator<Item = Option<String>>) -> Self {
        // Names come from files, and must not steer a terminal.
        let tame = |text: String| text.replace(char::is_control, "?");
        let label = [name].into_iter().chain(facts.into_iter().flatten()).map(tame).collect();
        Self { kind, label, children: Vec::new(), cpus: IdSet::default() }
    }

    fn on(self, cpus: &IdSet) -> Self {
        Self { cpus: cpus.clone(), ..self }
    }

    /// Puts `item` under the smallest thing that has all of its CPUs.
    fn nest(&mut self, item: Self) {
        // Some clouds' files give several nodes one mask.
        let may_hold = |kind| !matches!((kind, item.kind), (Kind::Cores, _) | (Kind::Node(_), Kind::Node(_)));
        match self.children.iter_mut().find(|child| may_hold(child.kind) && item.cpus.is_within(&child.cpus)) {
            Some(child) => child.nest(item),
            None => self.children.push(item),
        }
    }

    /// Orders the children by their CPUs, and with `fold` makes one line of neighbouring cores that are alike.
    fn tidy(&mut self, fold: bool) {
        self.children.sort_by_key(|child| child.cpus.first().unwrap_or(u32::MAX));
        self.children.iter_mut().for_each(|child| child.tidy(fold));
        let mut run = 1;
        self.children.dedup_by(|next, first| {
            let is_alike = fold && [first.kind, next.kind] == [Kind::Cores; 2] && first.label[2..] == next.label[2..];
            run = if is_alike { run + 1 } else { 1 };
            if is_alike {
                first.cpus = first.cpus.iter().chain(next.cpus.iter()).collect();
                (first.label[0], first.label[1]) = (format!("{run} cores"), cpus(&first.cpus));
            }
            is_alike
        });
    }

    /// Gives each node its devices.
    fn attach(&mut self, devices: &mut BTreeMap<Option<u32>, Vec<Self>>) {
        self.children.iter_mut().for_each(|child| child.attach(devices));
        if let Kind::Node(id) = self.kind {
            self.children.extend(devices.remove(&Some(id)).into_iter().flatten());
        }
    }
}

/// With `all` it has every core and PCI function.
pub fn of(machine: &Topology, all: bool) -> Item {
    let mut root = Item::new(Kind::Group, "Machine".into(), [machine.architecture.clone(), machine.cpu_model.clone()]);
    let packages = machine.packages.iter().map(|package| {
        let name = package.id.map_or("Package".into(), |id| format!("Package {id}"));
        Item::new(Kind::Group, name, []).on(&package.cpus)
    });
    let is_private = |cache: &Cache| cache.level < 3 && machine.cores.iter().any(|core| core.cpus == cache.cpus);
    let (private, mut shared): (Vec<_>, Vec<_>) = machine.caches.iter().partition(|cache| is_private(cache));
    shared.sort_by_key(|cache| Reverse(cache.level));
    let caches = shared.iter().map(|it| Item::new(Kind::Cache, cache(it), [Some(cpus(&it.cpus))]).on(&it.cpus));
    let nodes = machine.numa_nodes.iter().map(|it| node(machine, it));
    let mut groups: Vec<_> = packages.chain(nodes).chain(caches).collect();
    // The sort is stable, so of things with the same CPUs the package is outermost.
    groups.sort_by_key(|item| Reverse(item.cpus.len()));
    groups.into_iter().chain(machine.cores.iter().map(|it| core(it, &private))).for_each(|item| root.nest(item));
    root.tidy(!all);

    let mut devices = devices(machine, all);
    root.attach(&mut devices);
    root.children.extend(devices.into_iter().map(|(node, children)| {
        let name = node.map_or("NUMA node unknown".into(), |id| format!("NUMA node {id}, which is not online"));
        Item { children, ..Item::new(Kind::Group, name, []) }
    }));
    root
}

fn cpus(set: &IdSet) -> String {
    format!("CPU{} {set}", if set.len() == 1 { "" } else { "s" })
}

/// Three digits or so.
fn size(bytes: u64) -> String {
    let step = (bytes.max(1).ilog2() / 10).min(4);
    let amount = bytes as f64 / (1_u64 << (10 * step)) as f64;
    let digits = if amount < 10.0 {
        100.0
    } else if amount < 100.0 {
        10.0
    } else {
        1.0
    };
    format!("{} {}", (amount * digits).round() / digits, ["B", "KiB", "MiB", "GiB", "TiB"][step as usize])
}

fn cache(cache: &Cache) -> String {
    let letter = match cache.kind.as_deref() {
        Some("data") => "d",
        Some("instruction") => "i",
        _ => "",
    };
    format!("L{}{letter}{}", cache.level, cache.bytes.map_or(String::new(), |bytes| format!(" {}", size(bytes))))
}

fn node(machine: &Topology, node: &NumaNode) -> Item {
    let holds = match machine.owner(node) {
        Some(gpu) => Some(format!("the memory of GPU {}", gpu.bus_id)),
        None if node.cpus.is_empty() => node.memory_bytes.map(|_| "no CPUs".into()),
        None => Some(cpus(&node.cpus)),
    };
    Item::new(Kind::Node(node.id), format!("NUMA node {}", node.id), [node.memory_bytes.map(size), holds])
        .on(&node.cpus)
}

fn core(core: &Core, private: &[&Cache]) -> Item {
    let mut caches: Vec<_> = private.iter().filter(|cache| cache.cpus == core.cpus).collect();
    caches.sort_by_key(|cache| Reverse(cache.level));
    let threads = (core.cpus.len() > 1).then(|| format!("{} threads", core.cpus.len()));
    let capacity = core.capacity.filter(|&it| it != 1024).map(|it| format!("capacity {it}"));
    let facts = [Some(cpus(&core.cpus)), threads, capacity].into_iter().chain(caches.iter().map(|it| Some(cache(it))));
    Item::new(Kind::Cores, "Core".into(), facts).on(&core.cpus)
}

fn pci_link(function: &Function) -> Option<String> {
    Some(format!("PCIe {} GT/s x{}", function.gigatransfers?, function.lanes?))
}

fn gpu(at: usize, gpu: &Gpu, link: Option<String>) -> Item {
    let mut totals = BTreeMap::new();
    for link in &gpu.links {
        let to = match link.to {
            LinkEnd::Gpu => "GPUs",
            LinkEnd::Switch => "switches",
            LinkEnd::Cpu => "the CPU",
        };
        let kind = if link.kind == LinkKind::Xgmi { "XGMI link" } else { "NVLink" };
        *totals.entry((kind, to)).or_insert(0) += u64::from(link.count);
    }
    let links = totals.iter().map(|((kind, to), &count)| Some(format!("{} to {to}", counted(count as usize, kind))));
    let facts = [
        gpu.name.clone(),
        gpu.ordinal.map(|ordinal| format!("CUDA device {ordinal}")),
        gpu.capability.map(|capability| format!("sm_{capability}")),
        link,
        gpu.c2c_mbyte.map(|mbytes| format!("C2C {} GB/s", mbytes / 1000)),
        gpu.memory_node.map(|node| format!("memory on node {node}")),
    ];
    Item::new(Kind::Gpu(gpu.bus_id), format!("GPU{at} {}", gpu.bus_id), facts.into_iter().chain(links))
}

fn nic(at: usize, nic: &Nic, link: Option<String>) -> Item {
    let ports = nic.ports.iter().map(|port| {
        Some(match (port.is_up, port.mbit) {
            (Some(false), _) => format!("{} down", port.name),
            (_, Some(mbit)) => format!("{} {} Gbit/s", port.name, f64::from(mbit) / 1e3),
            (_, None) => port.name.clone(),
        })
    });
    let name = nic.bus_id.map_or(format!("NIC{at}"), |bus_id| format!("NIC{at} {bus_id}"));
    Item::new(Kind::Nic, name, ports.chain([link]))
}

pub fn counted(count: usize, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

/// The PCI trees on each node. Without `all` they have only GPUs, NICs, what a file leaves unnamed, and switches.
fn devices(machine: &Topology, all: bool) -> BTreeMap<Option<u32>, Vec<Item>> {
    let mut tops = BTreeMap::<_, Vec<_>>::new();
    let mut items = BTreeMap::new();
    let link = |bus_id| pci_link(machine.function(bus_id)?);
    for (at, it) in machine.gpus.iter().enumerate() {
        items.insert(it.bus_id, (it.numa_node, gpu(at, it, link(it.bus_id))));
    }
    for (at, it) in machine.nics.iter().enumerate() {
        match it.bus_id.filter(|bus_id| !items.contains_key(bus_id)) {
            Some(bus_id) => _ = items.insert(bus_id, (it.numa_node, nic(at, it, link(bus_id)))),
            None => tops.entry(it.numa_node).or_default().push(nic(at, it, None)),
        }
    }
    let above = |bus_id: &BusId| {
        let above = machine.function(*bus_id).and_then(|it| if all { it.parent } else { it.switch });
        above.filter(|&above| machine.function(above).is_some())
    };
    let lineage = |bus_id| std::iter::successors(Some(bus_id), above).take(64);
    let unnamed = machine.pci.iter().filter(|it| all || it.class.is_none()).map(|it| it.bus_id);
    let shown: BTreeSet<_> = items.keys().copied().chain(unnamed).flat_map(lineage).collect();
    let inner: BTreeSet<_> = shown.iter().filter_map(above).collect();
    for it in machine.pci.iter().filter(|it| shown.contains(&it.bus_id)) {
        let what = if !inner.contains(&it.bus_id) {
            "device"
        } else if all {
            "bridge"
        } else {
            "switch"
        };
        let ids = it.vendor.zip(it.device).map(|(vendor, device)| format!("{vendor:04x}:{device:04x}"));
        let facts =
            [it.class.filter(|_| all).map(|class| format!("class {class:06x}")), ids.filter(|_| all), pci_link(it)];
        items
            .entry(it.bus_id)
            .or_insert((it.numa_node, Item::new(Kind::Pci, format!("PCI {what} {}", it.bus_id), facts)));
    }

    // The deepest go first, so that each is whole when it joins its parent.
    let mut order = Vec::from_iter(shown);
    order.sort_by_cached_key(|&bus_id| Reverse(lineage(bus_id).count()));
    for bus_id in order {
        let Some((node, item)) = items.remove(&bus_id) else { continue };
        match above(&bus_id).and_then(|above| items.get_mut(&above)) {
            Some((home, parent)) => {
                // Old firmware names the node of a device and not of the bridges above it.
                *home = home.or(node);
                parent.children.push(item);
            }
            None => tops.entry(node).or_default().push(item),
        }
    }
    tops
}

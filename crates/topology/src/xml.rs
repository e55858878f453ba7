//! Reads NCCL's topology XML, as clouds ship it and as `NCCL_TOPO_DUMP_FILE` writes it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use roxmltree::{Document, Node};

use crate::ids::{MAX_IDS, hexadecimal};
use crate::model::gigatransfers;
use crate::{BusId, Error, Function, Gpu, IdSet, Link, LinkEnd, LinkKind, Nic, NumaNode, Port, Result, Topology};

/// The largest real files have 15 KiB, 200 elements, 7 levels and 8 GPUs.
const MAX_BYTES: u64 = 1 << 20;
const MAX_ELEMENTS: usize = 8192;
const MAX_DEPTH: usize = 32;
const MAX_GPUS: usize = 256;

impl Topology {
    /// The machine that the file describes. Most such files leave out much that NCCL would detect.
    pub fn from_nccl_xml(path: &Path) -> Result<Self> {
        let refuse =
            |why: &dyn Display| Error::Input(format!("cannot read the topology file {}: {why}", path.display()));
        let text = tutti_sys::text::read_lossy(path, MAX_BYTES).map_err(|cause| refuse(&cause))?;
        // XML forbids blank lines before its declaration, which says nothing that is needed.
        let text = text.replacen("<?xml ", "<?was ", 1);
        let document = Document::parse(&text).map_err(|cause| match cause {
            roxmltree::Error::DtdDetected => {
                refuse(&"it has a DOCTYPE, which NCCL's files do not; hwloc's are not read")
            }
            cause => refuse(&format_args!("it is not well-formed XML: {cause}")),
        })?;
        read(Element(document.root_element())).map_err(|why| refuse(&why))
    }
}

/// An error is a sentence that names the line.
type Parsed<T> = Result<T, String>;

#[derive(Clone, Copy)]
struct Element<'a>(Node<'a, 'a>);

impl<'a> Element<'a> {
    fn name(self) -> String {
        self.0.tag_name().name().to_ascii_lowercase()
    }

    fn children(self) -> impl Iterator<Item = Self> {
        self.0.children().filter(Node::is_element).map(Self)
    }

    fn refuse<T>(self, why: impl Display) -> Parsed<T> {
        Err(format!("line {}: <{}> {why}", self.0.document().text_pos_at(self.0.range().start).row, self.name()))
    }

    /// An empty attribute is as good as none.
    fn text(self, name: &str) -> Option<&'a str> {
        let found = self.0.attributes().find(|attribute| attribute.name().eq_ignore_ascii_case(name));
        Some(found?.value().trim()).filter(|text| !text.is_empty())
    }

    fn get<T>(self, name: &str, example: &str, parse: impl Fn(&str) -> Option<T>) -> Parsed<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        match parse(text) {
            None => self.refuse(format_args!("has {name}={text:.40?}, where something like {example:?} belongs")),
            value => Ok(value),
        }
    }

    /// NCCL writes -1 for what it does not know.
    fn number(self, name: &str) -> Parsed<Option<u32>> {
        Ok(self.get(name, "1", |text| text.parse::<i32>().ok())?.and_then(|number| number.try_into().ok()))
    }

    /// And 0, where that cannot be meant.
    fn positive(self, name: &str) -> Parsed<Option<u32>> {
        Ok(self.number(name)?.filter(|&number| number > 0))
    }

    /// A class may be cut short, since NCCL matches it by prefix.
    fn class(self, name: &str) -> Parsed<Option<u32>> {
        let digits = |text: &str| text.rsplit(['x', 'X']).next().map_or(0, str::len) as u32;
        let padded =
            |text: &str| hexadecimal(text)?.checked_shl(24_u32.checked_sub(4 * digits(text).next_multiple_of(2))?);
        self.get(name, "0x030200", padded)
    }
}

fn read(system: Element) -> Parsed<Topology> {
    if system.name() != "system" {
        return system.refuse("is the root, where NCCL's topology files have <system>");
    }
    if let Some(extra) = system.0.descendants().filter(Node::is_element).nth(MAX_ELEMENTS) {
        return Element(extra)
            .refuse(format_args!("is one more than the {MAX_ELEMENTS} elements that a file may have"));
    }
    if let Some(deep) = system.0.descendants().find(|it| it.is_element() && it.ancestors().nth(MAX_DEPTH + 1).is_some())
    {
        return Element(deep).refuse(format_args!("is nested more than {MAX_DEPTH} deep"));
    }
    if let Some(version) = system.number("version")?.filter(|&version| version > 2) {
        return system.refuse(format_args!("has version {version}, but this release reads only 1 and 2"));
    }
    let mut reader = Reader::default();
    let mut host = None;
    for child in system.children() {
        match child.name().as_str() {
            // A job that spans an NVLink domain dumps all of its hosts, whose bus ids repeat.
            "cpu" if child.text("host_hash").is_some_and(|hash| hash != *host.get_or_insert(hash)) => {
                reader.machine.warnings.push("the file describes several hosts; this is the first".into());
                reader.machine.warnings.dedup();
            }
            "cpu" => reader.cpu(child)?,
            "pci" | "gpu" | "nic" => return child.refuse("must be inside a <cpu>"),
            _ => reader.stranger(child)?,
        }
    }
    if system.children().all(|child| child.name() != "cpu") {
        return system.refuse("has no <cpu>");
    }
    let Reader { mut machine, functions, nodes, homeless } = reader;
    machine.pci = functions.into_values().collect();
    machine.numa_nodes = nodes.into_values().collect();
    machine.gpus.sort_by_key(|gpu| gpu.bus_id);
    machine.nics.sort_by_key(|nic| nic.bus_id);
    machine.classify();
    if machine.gpus.len() > MAX_GPUS {
        return system.refuse(format_args!("has {} GPUs, but may have {MAX_GPUS}", machine.gpus.len()));
    }
    machine.cpus = homeless.into_iter().chain(machine.numa_nodes.iter().flat_map(|node| node.cpus.iter())).collect();
    (machine.allowed.cpus, machine.allowed.numa_nodes) = (machine.cpus.clone(), machine.node_ids());
    Ok(machine)
}

#[derive(Default)]
struct Reader {
    machine: Topology,
    functions: BTreeMap<BusId, Function>,
    nodes: BTreeMap<u32, NumaNode>,
    /// The CPUs whose node is not given.
    homeless: BTreeSet<u32>,
}

impl Reader {
    /// What NCCL calls a CPU is a NUMA node.
    fn cpu(&mut self, cpu: Element) -> Parsed<()> {
        let cpus = cpu.get("affinity", "0000ffff,00000000", IdSet::from_mask)?.unwrap_or_default();
        let id = cpu.number("numaid")?;
        match id {
            Some(MAX_IDS..) => return cpu.refuse(format_args!("has a numaid of {MAX_IDS} or more")),
            Some(id) if self.nodes.contains_key(&id) => return cpu.refuse(format_args!("repeats numaid {id}")),
            Some(id) => _ = self.nodes.insert(id, NumaNode { id, cpus, ..NumaNode::default() }),
            None => self.homeless.extend(cpus.iter()),
        }
        let machine = &mut self.machine;
        let architecture = cpu.text("arch").map(|name| name.to_ascii_lowercase().replace("arm64", "aarch64"));
        machine.architecture = machine.architecture.take().or(architecture);
        machine.cpu_model = machine.cpu_model.take().or(cpu.text("vendor").map(String::from));
        self.devices(cpu, id, None)
    }

    fn devices(&mut self, parent: Element, node: Option<u32>, above: Option<BusId>) -> Parsed<()> {
        for child in parent.children() {
            match (child.name().as_str(), above) {
                ("pci", _) => self.pci(child, node, above)?,
                ("nic", _) => self.nic(child, node, above)?,
                ("gpu", Some(bus_id)) => self.gpu(child, node, bus_id)?,
                ("gpu", None) => return child.refuse("must be inside a <pci>"),
                _ => self.stranger(child)?,
            }
        }
        Ok(())
    }

    /// Newer versions of NCCL add elements, which do no harm unless devices are lost with them.
    fn stranger(&self, element: Element) -> Parsed<()> {
        let is_device = |node: Node| matches!(Element(node).name().as_str(), "pci" | "gpu" | "nic" | "net");
        if element.0.descendants().any(is_device) || element.text("busid").is_some() {
            return element.refuse("does not belong here");
        }
        Ok(())
    }

    fn pci(&mut self, pci: Element, numa_node: Option<u32>, above: Option<BusId>) -> Parsed<()> {
        let Some(bus_id) = pci.get("busid", "0000:3b:00.0", BusId::read)? else { return pci.refuse("has no busid") };
        let function = Function {
            bus_id,
            class: pci.class("class")?,
            vendor: pci.get("vendor", "0x10de", hexadecimal)?,
            device: pci.get("device", "0x2330", hexadecimal)?,
            numa_node,
            // NCCL leaves out the ports between a switch and its devices.
            parent: above,
            switch: above,
            // The kernel writes `Unknown`, and dumps pass that on.
            gigatransfers: pci.text("link_speed").and_then(gigatransfers),
            lanes: pci.positive("link_width")?.filter(|&lanes| lanes <= 32),
        };
        // Clouds' own files repeat bus ids, and NCCL takes them.
        match self.functions.entry(bus_id) {
            Entry::Vacant(room) => _ = room.insert(function),
            Entry::Occupied(_) => {
                self.machine.warnings.push(format!("the file repeats busid {bus_id}; the first counts"))
            }
        }
        self.devices(pci, numa_node, Some(bus_id))
    }

    fn gpu(&mut self, element: Element, node: Option<u32>, bus_id: BusId) -> Parsed<()> {
        // The parts of a partitioned GPU each have an element.
        if self.machine.gpu(bus_id).is_some() {
            return Ok(());
        }
        let mut gpu = Gpu::new(bus_id, node);
        // RCCL names the architecture, and counts compute units in `sm`.
        gpu.name = element.text("gcn").map(|name| format!("gfx{}", name.trim_start_matches("gfx")));
        gpu.capability = element.positive("sm")?.filter(|_| gpu.name.is_none());
        for child in element.children() {
            let kind = match child.name().as_str() {
                "nvlink" => LinkKind::Nvlink,
                "xgmi" => LinkKind::Xgmi,
                "c2c" => {
                    let both = child.positive("bw")?.zip(child.positive("count")?);
                    gpu.c2c_mbyte = both.map(|(each, count)| u64::from(each) * u64::from(count));
                    continue;
                }
                _ => continue,
            };
            // A virtual machine may hide the far end, and its file then names the GPU itself.
            let target = child.get("target", "0000:3b:00.0", BusId::read)?.filter(|&target| target != bus_id);
            let to = match child.class("tclass")? {
                Some(0x06_8000) => LinkEnd::Switch,
                Some(0x06_8001) => LinkEnd::Cpu,
                _ => LinkEnd::Gpu,
            };
            gpu.links.push(Link { kind, to, target, count: child.positive("count")?.unwrap_or(1) });
        }
        self.machine.gpus.push(gpu);
        Ok(())
    }

    fn nic(&mut self, element: Element, numa_node: Option<u32>, bus_id: Option<BusId>) -> Parsed<()> {
        let port = |net: Element| {
            let name = net.text("name").unwrap_or("net").into();
            Ok(Port { name, kind: None, mbit: net.positive("speed")?, is_up: None })
        };
        let ports = element.children().filter(|child| child.name() == "net").map(port).collect::<Parsed<Vec<_>>>()?;
        match self.machine.nics.iter_mut().find(|nic| bus_id.is_some() && nic.bus_id == bus_id) {
            Some(nic) => nic.ports.extend(ports),
            None => self.machine.nics.push(Nic { bus_id, numa_node, ports }),
        }
        Ok(())
    }
}

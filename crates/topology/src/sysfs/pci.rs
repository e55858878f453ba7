//! The PCI tree, and what NVIDIA's kernel driver says of its GPUs.

use std::path::Path;

use super::{Dir, field};
use crate::ids::hexadecimal;
use crate::model::gigatransfers;
use crate::{BusId, Function, Topology};

const DIRECTORY: &str = "sys/bus/pci/devices";

/// The functions that a device's path passes through, from the root complex down.
pub fn chain(path: &Path) -> Vec<BusId> {
    let names: Vec<_> = path.iter().filter_map(|name| name.to_str()).collect();
    // A device may host a root complex of its own, as Intel's VMD does.
    let complex = names.iter().rposition(|name| name.starts_with("pci") && name.contains(':'));
    names[complex.map_or(names.len(), |at| at + 1)..].iter().map_while(|name| BusId::read(name)).collect()
}

pub fn all(root: &Dir) -> Vec<BusId> {
    root.join(DIRECTORY).names().iter().filter_map(|name| BusId::read(name)).collect()
}

/// Adds those of the `wanted` functions that exist, and the bridges above them. The nodes must have been read.
pub fn read(root: &Dir, mut wanted: Vec<BusId>, machine: &mut Topology) {
    while let Some(bus_id) = wanted.pop() {
        let dir = root.join(format!("{DIRECTORY}/{bus_id}"));
        if let Err(at) = machine.pci.binary_search_by_key(&bus_id, |function| function.bus_id)
            && dir.exists()
        {
            let function = function(&dir, bus_id, machine);
            wanted.extend(function.parent);
            machine.pci.insert(at, function);
        }
    }
    machine.classify();
}

fn function(dir: &Dir, bus_id: BusId, machine: &Topology) -> Function {
    let chain = dir.0.read_link().map_or(Vec::new(), |path| chain(&path));
    // Right above a device is a downstream port or a root port, and above a downstream port is its switch.
    let [parent, switch] = [1, 2].map(|steps| chain.iter().nth_back(steps).copied());
    let [class, vendor, device] = ["class", "vendor", "device"].map(|name| hexadecimal(&dir.text(name)?));
    // An idle GPU slows its link, so the current speed says little. Both ends limit the most.
    let ends = [Some(dir.clone()), parent.map(|parent| Dir(dir.0.with_file_name(parent.to_string())))];
    let has_link = dir.0.join("current_link_width").exists();
    let link = |what: &str| {
        let most = ends.iter().flatten().filter_map(|end| gigatransfers(&end.text(&format!("max_link_{what}"))?));
        let current = || gigatransfers(&dir.text(&format!("current_link_{what}"))?);
        has_link.then(|| most.reduce(f64::min).or_else(current)).flatten()
    };
    // A width of 255 or 63 is what a virtual function's or a missing link's register reads as.
    let lanes = link("width").map(|lanes| lanes as u32).filter(|&lanes| lanes <= 32);
    let numa_node = node_of(dir, machine);
    Function { bus_id, class, vendor, device, numa_node, parent, switch, gigatransfers: link("speed"), lanes }
}

/// The node that a device names, or else the one that has all of its local CPUs. A device of which the firmware says
/// nothing has every CPU as local, and stays unknown.
pub fn node_of(device: &Dir, machine: &Topology) -> Option<u32> {
    device.number("numa_node").or_else(|| {
        let local = device.set("local_cpulist", "local_cpus")?.and(&machine.cpus);
        let node = machine.numa_nodes.iter().find(|node| local.is_within(&node.cpus))?;
        (local != machine.cpus).then_some(node.id)
    })
}

pub fn read_nvidia_driver(root: &Dir, machine: &mut Topology) {
    let gpus = root.join("proc/driver/nvidia/gpus");
    for name in gpus.names() {
        let Some(bus_id) = BusId::read(&name) else { continue };
        let [about, numa] = ["information", "numa_status"].map(|file| gpus.join(&name).text(file).unwrap_or_default());
        let gpu = machine.enter_gpu(bus_id);
        // The driver writes question marks for what it has not yet asked the GPU.
        let known = |name| field(&about, name).filter(|it| !it.contains('?') && *it != "Unknown").map(String::from);
        gpu.name = known("Model");
        gpu.uuid = known("GPU UUID");
        gpu.memory_node = field(&numa, "Node").and_then(|node| node.parse().ok());
    }
}

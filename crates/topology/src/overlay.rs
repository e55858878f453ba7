//! Lays a file's description over what was detected.
//!
//! A virtual machine flattens its PCI tree and may hide its nodes, and the cloud's file puts those back. So the file
//! says where devices are, and the machine says which are there.

use std::collections::BTreeSet;
use std::path::Path;

use crate::{BusId, Function, Gpu, NumaNode, Topology};

impl Topology {
    pub(crate) fn overlay(&mut self, mut file: Self, path: &Path) {
        self.warnings.append(&mut file.warnings);
        let detected: BTreeSet<_> = self.addresses().collect();
        let named = file.pci.iter().map(|function| function.bus_id).filter(|bus_id| detected.contains(bus_id));
        // Switches are invented, so one counts as there if anything beneath it is.
        let kept: BTreeSet<_> = named.flat_map(|bus_id| file.switches_above(bus_id).chain([bus_id])).collect();
        let is_foreign = kept.is_empty() && !file.pci.is_empty();
        let missing = file.pci.len() - kept.len();
        let path = path.display();
        if is_foreign {
            return self.warnings.push(format!("{path} is not used, since this machine has none of its PCI devices"));
        } else if missing > 0 {
            let devices = if missing == 1 { "device" } else { "devices" };
            self.warnings.push(format!("{path} names {missing} PCI {devices} that this machine does not have"));
        }
        self.overlay_nodes(&file);

        file.pci.iter().filter(|told| kept.contains(&told.bus_id)).for_each(|told| self.overlay_function(told));
        self.classify();
        for told in file.gpus.iter().filter(|gpu| kept.contains(&gpu.bus_id)) {
            self.enter_gpu(told.bus_id).fill_from(told);
        }
        self.overlay_ports(&file, &kept);
        let moved = |bus_id: Option<BusId>| file.function(bus_id?)?.numa_node;
        self.gpus.iter_mut().for_each(|gpu| gpu.numa_node = moved(Some(gpu.bus_id)).or(gpu.numa_node));
        self.nics.iter_mut().for_each(|nic| nic.numa_node = moved(nic.bus_id).or(nic.numa_node));
    }

    /// NVML may know of GPUs that a sandbox's sysfs does not.
    fn addresses(&self) -> impl Iterator<Item = BusId> {
        self.pci.iter().map(|function| function.bus_id).chain(self.gpus.iter().map(|gpu| gpu.bus_id))
    }

    /// The kernel is right about the nodes that it knows. If the file has others, the machine hides its own.
    fn overlay_nodes(&mut self, file: &Self) {
        let hidden: Vec<_> = file.numa_nodes.iter().filter(|node| self.node(node.id).is_none()).collect();
        if hidden.is_empty() {
            return;
        }
        self.numa_nodes.extend(hidden.iter().map(|node| NumaNode { id: node.id, ..NumaNode::default() }));
        self.numa_nodes.sort_by_key(|node| node.id);
        let has_masks = file.numa_nodes.iter().all(|node| !node.cpus.is_empty());
        for node in &mut self.numa_nodes {
            node.distances = None;
            if has_masks {
                let others = node.cpus.iter().filter(|&cpu| !file.cpus.contains(cpu));
                let told = file.node(node.id).map(|told| told.cpus.and(&self.cpus)).unwrap_or_default();
                node.cpus = others.chain(told.iter()).collect();
            }
        }
    }

    fn overlay_function(&mut self, told: &Function) {
        let at = self.pci.binary_search_by_key(&told.bus_id, |function| function.bus_id).unwrap_or_else(|at| {
            self.pci.insert(at, Function::new(told.bus_id));
            at
        });
        let own = &mut self.pci[at];
        own.parent = told.parent;
        own.switch = told.switch;
        own.numa_node = told.numa_node.or(own.numa_node);
        own.gigatransfers = told.gigatransfers.or(own.gigatransfers);
        own.lanes = told.lanes.or(own.lanes);
        own.class = own.class.or(told.class);
        own.vendor = own.vendor.or(told.vendor);
        own.device = own.device.or(told.device);
    }

    /// A file may place a port by its name alone, under a function that is not the port's own or under none.
    fn overlay_ports(&mut self, file: &Self, kept: &BTreeSet<BusId>) {
        for told in &file.nics {
            let mut is_placed = false;
            for port in &told.ports {
                let Some(at) = self.nics.iter().position(|nic| nic.ports.iter().any(|own| own.name == port.name))
                else {
                    continue;
                };
                is_placed = true;
                let nic = &mut self.nics[at];
                nic.numa_node = told.numa_node.or(nic.numa_node);
                let same = nic.ports.iter_mut().filter(|own| own.name == port.name);
                same.for_each(|own| own.mbit = own.mbit.or(port.mbit));
            }
            if let Some(bus_id) = told.bus_id.filter(|bus_id| !is_placed && kept.contains(bus_id)) {
                let nic = self.enter_nic(bus_id);
                if nic.ports.is_empty() {
                    nic.ports.clone_from(&told.ports);
                }
            }
        }
    }
}

impl Gpu {
    fn fill_from(&mut self, told: &Self) {
        self.name = self.name.take().or(told.name.clone());
        self.capability = self.capability.or(told.capability);
        self.c2c_mbyte = self.c2c_mbyte.or(told.c2c_mbyte);
        if self.links.is_empty() {
            self.links.clone_from(&told.links);
        }
    }
}

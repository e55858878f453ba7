//! Network interfaces and RDMA devices, and the hardware beneath them.

use super::{Dir, pci};
use crate::{BusId, Nic, Port, PortKind, Topology};

/// A bridge on a VLAN on a bond is three deep.
const MAX_STACKING: u32 = 4;

const NET: &str = "sys/class/net";
const CLASSES: [(&str, PortKind); 3] =
    [("sys/class/infiniband", PortKind::Rdma), ("sys/class/cxi", PortKind::Rdma), (NET, PortKind::Interface)];

/// A name that has hardware beneath it.
pub struct Found {
    pub name: String,
    dir: Dir,
    kind: PortKind,
    /// The function of each device that it uses, or nothing for a device on another bus.
    pub functions: Vec<Option<BusId>>,
}

/// Everything that has hardware beneath it, for RDMA first. It reads only links, which asks nothing of any driver.
pub fn find(root: &Dir) -> Vec<Found> {
    CLASSES.into_iter().flat_map(|(class, kind)| find_in(&root.join(class), kind)).collect()
}

pub fn find_interfaces(root: &Dir) -> Vec<Found> {
    find_in(&root.join(NET), PortKind::Interface)
}

fn find_in(class: &Dir, kind: PortKind) -> Vec<Found> {
    let found = |name: String| {
        let dir = class.join(&name);
        let own = hardware(class, &name);
        // Hyper-V's interfaces are devices of their own, and stand on the virtual function that does the work.
        let lower = if matches!(own, Some(Some(_))) { Vec::new() } else { beneath(class, &name, MAX_STACKING) };
        match own {
            _ if !lower.is_empty() => Some(Found { name, dir, kind: PortKind::Stacked, functions: lower }),
            // Software RDMA devices have no function, and are of no use to tell apart.
            Some(None) if kind == PortKind::Rdma => None,
            own => Some(Found { name, dir, kind, functions: vec![own?] }),
        }
    };
    class.names().into_iter().filter_map(found).collect()
}

/// Nothing for a virtual device, and otherwise its function if it has one.
fn hardware(class: &Dir, name: &str) -> Option<Option<BusId>> {
    let path = class.0.join(name).read_link().ok()?;
    path.iter().all(|part| part != "virtual").then(|| pci::chain(&path).pop())
}

fn beneath(class: &Dir, name: &str, depth: u32) -> Vec<Option<BusId>> {
    let names = if depth == 0 || name == "lo" { Vec::new() } else { class.join(name).names() };
    let below = |lower| match hardware(class, lower) {
        Some(Some(function)) => vec![Some(function)],
        _ => beneath(class, lower, depth - 1),
    };
    let mut functions: Vec<_> = names.iter().filter_map(|name| name.strip_prefix("lower_")).flat_map(below).collect();
    functions.sort_unstable();
    functions.dedup();
    functions
}

/// Adds the ports to the NICs. Their functions must have been read.
pub fn read(mut found: Vec<Found>, machine: &mut Topology) {
    found.sort_by_key(|found| found.kind == PortKind::Stacked);
    for Found { name, dir, kind, functions } in found {
        let (mbit, is_up) = if kind == PortKind::Rdma { rdma_state(&dir) } else { interface_state(&dir) };
        for function in functions {
            let port = Port { name: name.clone(), kind: Some(kind), mbit, is_up };
            match function {
                Some(bus_id) => machine.enter_nic(bus_id).ports.push(port),
                None => {
                    let numa_node = pci::node_of(&dir.join("device"), machine);
                    let at = machine.nics.partition_point(|nic| nic.bus_id.is_none());
                    machine.nics.insert(at, Nic { bus_id: None, numa_node, ports: vec![port] });
                }
            }
        }
    }
}

fn interface_state(dir: &Dir) -> (Option<u32>, Option<bool>) {
    let is_up = dir.text("operstate").filter(|state| state != "unknown").map(|state| state == "up");
    // Old drivers write -1 without its sign, in 16 or 32 bits.
    (dir.number("speed").filter(|&mbit| !matches!(mbit, 0 | 0xffff | u32::MAX)), is_up)
}

/// The speed of the active ports together, and whether there are any.
fn rdma_state(dir: &Dir) -> (Option<u32>, Option<bool>) {
    let ports: Vec<_> = dir.join("ports").names().iter().map(|port| dir.join("ports").join(port)).collect();
    let is_active = |port: &Dir| port.text("state").map(|state| state.ends_with("ACTIVE"));
    let rate = |port: &Dir| Some((port.text("rate")?.split(' ').next()?.parse::<f64>().ok()? * 1e3) as u32);
    let rates = ports.iter().filter(|port| is_active(port) != Some(false)).filter_map(rate);
    (rates.reduce(u32::saturating_add), ports.iter().filter_map(is_active).max())
}

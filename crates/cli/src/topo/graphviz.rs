//! The machine as a graph in Graphviz's language.

use std::collections::{BTreeMap, HashMap};

use tutti_topology::{BusId, LinkEnd, Topology};

use super::tree::{Item, Kind};

const NVLINK: &str = "color=\"#4a8c00\", fontcolor=\"#4a8c00\", penwidth=2";

pub fn render(machine: &Topology, tree: &Item) -> String {
    let mut graph = Graph::default();
    graph.add(tree);
    graph.add_links(machine);
    let style = "graph [rankdir=LR, nodesep=0.15];\n  node [shape=box, style=\"rounded,filled\", fontname=Helvetica, \
                 fontsize=10];\n  edge [fontname=Helvetica, fontsize=9];";
    format!("graph machine {{\n  {style}\n  {}\n}}\n", graph.statements.join("\n  "))
}

#[derive(Default)]
struct Graph {
    statements: Vec<String>,
    gpus: HashMap<BusId, usize>,
}

impl Graph {
    /// Returns the number of the item's vertex.
    fn add(&mut self, item: &Item) -> usize {
        let vertex = self.statements.len();
        let colour = match item.kind {
            Kind::Group | Kind::Pci => "#f2f2f2",
            Kind::Node(_) => "#ffe2b8",
            Kind::Cache | Kind::Cores => "#ffffff",
            Kind::Gpu(bus_id) => {
                self.gpus.insert(bus_id, vertex);
                "#cdeba5"
            }
            Kind::Nic => "#c6def7",
        };
        // Graphviz reads escapes and HTML's entities in any label.
        let plain = |text: &String| text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
        let label = Vec::from_iter(item.label.iter().map(plain)).join("\\n");
        self.statements.push(format!("n{vertex} [label=\"{label}\", fillcolor=\"{colour}\"];"));
        for child in &item.children {
            let child = self.add(child);
            self.statements.push(format!("n{vertex} -- n{child};"));
        }
        vertex
    }

    /// All NVSwitches are one vertex, and two GPUs have one edge though both list their links.
    fn add_links(&mut self, machine: &Topology) {
        let mut edges = BTreeMap::<_, u64>::new();
        for (gpu, link) in machine.gpus.iter().flat_map(|gpu| gpu.links.iter().map(move |link| (gpu, link))) {
            let own = self.gpus[&gpu.bus_id];
            let far = link.target.and_then(|target| self.gpus.get(&target));
            match (link.to, far) {
                (LinkEnd::Switch, _) => *edges.entry((own, None)).or_default() += u64::from(link.count),
                (LinkEnd::Gpu, Some(&far)) => _ = edges.insert((own.min(far), Some(own.max(far))), link.count.into()),
                _ => {}
            }
        }
        if edges.keys().any(|(_, far)| far.is_none()) {
            self.statements.push("nvswitch [label=\"NVSwitch\", fillcolor=\"#cdeba5\"];".into());
        }
        self.statements.extend(edges.into_iter().map(|((own, far), count)| match far {
            Some(far) => format!("n{own} -- n{far} [xlabel=\"{count}\", constraint=false, {NVLINK}];"),
            None => format!("n{own} -- nvswitch [label=\"{count}\", {NVLINK}];"),
        }));
    }
}

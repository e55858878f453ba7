//! What every answer starts with: what was simulated, what was assumed, and how far to trust it.

use serde_json::{Value, json};
use tutti_sim::{Blueprint, Cluster, Constants, Gpu, Library, Network};

use super::setting::Setting;
use crate::Result;

pub struct Heading<'a> {
    pub setting: &'a Setting,
    pub cluster: &'a Cluster,
    /// Beside the cluster's.
    pub notes: &'a [String],
    pub is_step: bool,
}

/// Text from a file, without what would steer a terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|letter| !letter.is_control()).collect()
}

impl Heading<'_> {
    /// The error of calls on clusters that the fit did not see, where these are calls like those.
    fn error_percent(&self) -> Option<[f64; 2]> {
        (self.setting.library == Library::Nccl && self.setting.constants.is_none()).then_some(Constants::ERROR_PERCENT)
    }

    /// What the answer rests on that no measurement has checked, as a key and in words.
    fn unchecked(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let Self { setting, cluster, .. } = self;
        let is_nccl = setting.library == Library::Nccl;
        let has_fabric = cluster.nodes() > 1;
        let all = [
            (!is_nccl && cluster.gpu != Gpu::None, "tutti_on_gpus", "Tutti on GPUs"),
            (!is_nccl && cluster.gpu == Gpu::None && !has_fabric, "shared_memory", "shared memory"),
            (cluster.gpu == Gpu::H20, "h20", "H20"),
            (is_nccl && has_fabric && cluster.network == Network::Tcp, "nccl_on_tcp", "NCCL on TCP"),
            (is_nccl && has_fabric && cluster.collnet, "collnet", "CollNet"),
            (has_fabric && cluster.may_congest(), "congestion", "congestion"),
            (!setting.slow_rank.is_empty() || setting.links().next().is_some(), "faults", "faults"),
            (self.is_step, "steps", "whole steps"),
        ];
        all.into_iter().filter_map(|(holds, key, words)| holds.then_some((key, words)))
    }

    fn notes(&self) -> impl Iterator<Item = &String> {
        self.cluster.notes.iter().chain(self.notes)
    }

    pub fn lines(&self) -> Vec<String> {
        let Self { setting, cluster, .. } = self;
        let mut lines = vec![printable(&format!("{cluster}; as {}, {} fidelity", setting.library, setting.fidelity))];
        lines.extend(setting.slow_rank.iter().map(|(rank, factor)| format!("rank {rank} is {factor} times slower")));
        lines.extend(setting.links().map(|(link, share)| {
            if share > 0.0 { format!("{link} has {share} of its rate") } else { format!("{link} has failed") }
        }));
        lines.extend(self.error_percent().map(|[all, large]| {
            format!("Mean error of a call against measured clusters: {all} %, and {large} % from 64 MiB")
        }));
        let unchecked: Vec<_> = self.unchecked().map(|(_, words)| words).collect();
        if !unchecked.is_empty() {
            lines.push(format!("Not checked against measurements: {}", unchecked.join(", ")));
        }
        lines.extend(self.notes().map(|note| format!("Note: {note}")));
        lines
    }

    /// Prints `answer` with the same as keys.
    pub fn print_json(&self, mut answer: Value) -> Result<()> {
        let Self { setting, cluster, .. } = self;
        answer["as"] = json!(setting.library);
        (answer["fidelity"], answer["notes"]) = (json!(setting.fidelity), json!(Vec::from_iter(self.notes())));
        let planned = |value: fn(&Blueprint) -> Value| cluster.blueprint().map(value);
        answer["cluster"] = json!({
            "name": cluster.name, "gpu": cluster.gpu, "nodes": cluster.nodes(), "gpus_per_node": cluster.gpus_per_node(),
            "nvlink_gbyte": planned(|it| it.nvlink_gbyte.into()), "pci_gbyte": planned(|it| it.pci_gbyte.into()),
            "nics_per_node": planned(|it| it.nics().into()), "nic_gbit": planned(|it| it.nic_gbit.into()),
            "fabric": cluster.network, "fabric_shape": planned(|it| it.shape.name().into()),
            "leaf_ports": planned(|it| it.leaf_ports.into()), "pod_leaves": planned(|it| it.pod_leaves.into()),
            "oversubscription": planned(|it| it.oversubscription.into()),
            "core_oversubscription": planned(|it| it.core_oversubscription.into()),
            "routing": cluster.routing, "pxn": cluster.pxn, "collnet": cluster.collnet,
        });
        let ranks = setting.slow_rank.iter().map(|(rank, factor)| json!({ "rank": rank, "factor": factor }));
        let links = setting.links().map(|(link, share)| json!({ "link": link, "share": share }));
        answer["faults"] = json!({ "slow_ranks": Vec::from_iter(ranks), "links": Vec::from_iter(links) });
        let [all, large] = [0, 1].map(|at| self.error_percent().map(|both| both[at]));
        let unchecked: Vec<_> = self.unchecked().map(|(key, _)| key).collect();
        answer["accuracy"] = json!({ "error_percent": all, "large_error_percent": large, "unchecked": unchecked });
        crate::output::print_json(&answer)
    }
}

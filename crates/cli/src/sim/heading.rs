//! What every answer starts with: what was simulated, what was assumed, and how far to trust it.

use serde_json::{Value, json};
use tutti_sim::{Accuracy, Blueprint, Cluster, Gpu, Library, Options, Subject};

use super::setting::Setting;

pub struct Heading<'a> {
    setting: &'a Setting,
    cluster: &'a Cluster,
    notes: Vec<String>,
    accuracy: Accuracy,
}

/// Text from a file, without what would steer a terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|letter| !letter.is_control()).collect()
}

impl<'a> Heading<'a> {
    /// `notes` are beside the cluster's.
    pub fn new(
        setting: &'a Setting,
        cluster: &'a Cluster,
        options: &Options,
        subject: Subject,
        notes: &[String],
    ) -> Self {
        let mut notes = [&cluster.notes, notes].concat();
        if setting.library == Library::Tutti && cluster.gpu != Gpu::None && cluster.nodes() > 1 {
            notes.push("Tutti carries GPU data between hosts through host memory; --as nccl predicts NCCL".into());
        }
        Self { setting, cluster, notes, accuracy: Accuracy::of(cluster, options, subject) }
    }

    /// The cluster and the library, in a line.
    pub fn cluster(&self) -> String {
        let library = if self.setting.library == Library::Nccl { "NCCL" } else { "Tutti" };
        printable(&format!("{}; calls by {library}, {} fidelity", self.cluster, self.setting.fidelity))
    }

    /// How far to trust the answer, in sentences.
    pub fn accuracy(&self) -> Vec<String> {
        self.accuracy.lines.clone()
    }

    pub fn lines(&self) -> Vec<String> {
        let setting = self.setting;
        let mut lines = vec![self.cluster()];
        lines.extend(setting.slow_rank.iter().map(|(rank, factor)| format!("rank {rank} is {factor} times slower")));
        lines.extend(setting.links().map(|(link, share)| {
            if share > 0.0 { format!("{link} has {share} of its rate") } else { format!("{link} has failed") }
        }));
        lines.extend(self.accuracy());
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}")));
        lines.iter().map(|line| printable(line)).collect()
    }

    /// `answer`, with the same as keys.
    pub fn json(&self, mut answer: Value) -> Value {
        let Self { setting, cluster, .. } = self;
        answer["as"] = json!(setting.library);
        answer["fidelity"] = json!(setting.fidelity);
        answer["notes"] = json!(self.notes);
        let planned = |value: fn(&Blueprint) -> Value| cluster.blueprint().map(value);
        answer["cluster"] = json!({
            "name": cluster.name, "gpu": cluster.gpu, "nodes": cluster.nodes(), "gpus_per_node": cluster.gpus_per_node(),
            "nvlink_nodes": cluster.gpus_per_domain() / cluster.gpus_per_node(),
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
        answer["accuracy"] = json!(self.accuracy);
        answer
    }
}

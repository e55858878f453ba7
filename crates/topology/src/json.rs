//! The machine as one JSON object.

use serde_json::{Value, json};

use crate::Topology;

/// Raised when a key changes its meaning or goes.
const VERSION: u32 = 1;

impl Topology {
    /// The fields of the topology, and beside them what follows from those: counts, speeds and paths.
    pub fn to_json(&self) -> Value {
        let mut object = json!(self);
        object["version"] = json!(VERSION);
        (object["counts"], object["usable"]) = (json!(self.counts()), json!(self.usable()));
        for (at, gpu) in self.gpus.iter().enumerate() {
            object["gpus"][at]["cpus"] = json!(self.cpus_beside(gpu).ok());
            object["gpus"][at]["pci_gbyte"] = json!(self.pci_gbyte(gpu.bus_id));
        }
        for (at, nic) in self.nics.iter().enumerate() {
            (object["nics"][at]["name"], object["nics"][at]["mbit"]) = (json!(nic.name()), json!(nic.mbit()));
        }
        let to_gpus = self.gpus.iter().map(|gpu| Vec::from_iter(self.gpus.iter().map(|to| self.gpu_path(gpu, to))));
        let to_nics = self.gpus.iter().map(|gpu| Vec::from_iter(self.nics.iter().map(|to| self.nic_path(gpu, to))));
        object["paths"] = json!({ "gpu_to_gpu": Vec::from_iter(to_gpus), "gpu_to_nic": Vec::from_iter(to_nics) });
        object
    }
}

//! Slow ranks, and links that are degraded or have failed.

use super::Cluster;
use crate::Result;
use crate::error::{ensure, error};
use crate::text::quoted;

impl Cluster {
    /// Makes a GPU compute, and move data over its links, `factor` times slower.
    ///
    /// # Errors
    ///
    /// If there is no such GPU, it is slow already, or the factor is below one.
    pub fn slow_down(&mut self, gpu: u32, factor: f64) -> Result<()> {
        ensure!(gpu < self.gpus(), "there is no rank {gpu} among {}", self.gpus());
        ensure!((1.0..=1e6).contains(&factor), "a slow rank's factor must be from 1 to 1000000, not {factor}");
        ensure!(self.slow.iter().all(|&(other, _)| other != gpu), "rank {gpu} is named twice as slow");
        // A port that several slow GPUs share goes at the pace of the slowest.
        let port_of = |gpu: u32| self.host(gpu) * self.rails + self.rail(gpu);
        let port = port_of(gpu);
        let before = self.slow.iter().filter(|it| port_of(it.0) == port).map(|it| it.1).fold(1.0, f64::max);
        let further = (factor / before).max(1.0);
        self.cables.iter_mut().filter(|cable| cable.ends[0] == port).for_each(|cable| cable.rate /= further);
        self.nvlink[gpu as usize] /= factor;
        self.has_faults = true;
        self.slow.push((gpu, factor));
        Ok(())
    }

    /// Leaves a link with a share of its rate; with none it has failed. `link` names its two ends, as in
    /// `leaf0-spine3`, or one NIC or switch for all its links, or a GPU for its NVLinks.
    ///
    /// # Errors
    ///
    /// If there is no such link, or the failure cuts the cluster in two.
    pub fn degrade(&mut self, link: &str, share: f64) -> Result<()> {
        let is_share = share == 0.0 || (1e-6..=1.0).contains(&share);
        ensure!(is_share, "a degraded link keeps a share of its rate from 0 to 1, not {share}");
        self.has_faults = true;
        let link = link.trim().to_ascii_lowercase();
        if let Some(gpu) = numbered(&link, "gpu", self.gpus()) {
            ensure!(share > 0.0, "the cluster is disconnected without the NVLinks of {link}");
            self.nvlink[gpu as usize] *= share;
            return Ok(());
        }
        let ends = link.split(['-', '>']).map(|name| self.vertex(name.trim())).collect::<Result<Vec<_>>>()?;
        let mut cables =
            self.cables.iter_mut().filter(|cable| ends.iter().all(|end| cable.ends.contains(end))).peekable();
        if cables.peek().is_none() {
            let others = self.cables.iter().filter(|cable| cable.ends.contains(&ends[0]));
            let names: Vec<_> =
                others.take(4).map(|cable| cable.ends.map(|end| self.vertex_name(end)).join("-")).collect();
            return Err(error!("there is no link {}; those at that end include: {}", quoted(&link), names.join(", ")));
        }
        cables.for_each(|cable| cable.rate *= share);
        self.cables.retain(|cable| cable.rate > 0.0);

        // A GPU whose NIC is cut off borrows a neighbour's.
        let mut is_live = vec![false; self.vertices()];
        self.cables.iter().for_each(|cable| is_live[cable.ends[0] as usize] = true);
        let mut hosts = is_live[..self.ports() as usize].chunks(self.rails as usize);
        if let Some(host) = hosts.position(|ports| !ports.contains(&true)) {
            return Err(error!("the fabric is disconnected without {link}: host {host} has no NIC left"));
        }
        match self.gap(|port| is_live[port as usize]) {
            Some([one, other]) => {
                Err(error!("the fabric is disconnected without {link}: nic{one} cannot reach nic{other}"))
            }
            None => Ok(()),
        }
    }

    /// The host of a link as [`Self::degrade`] names it, unless it is between switches.
    pub fn host_of(&self, link: &str) -> Option<u32> {
        link.to_ascii_lowercase().split(['-', '>']).map(str::trim).find_map(|end| {
            let by_gpu = numbered(end, "gpu", self.gpus()).map(|gpu| self.host(gpu));
            by_gpu.or_else(|| numbered(end, "nic", self.ports()).map(|port| port / self.rails))
        })
    }

    fn vertex(&self, name: &str) -> Result<u32> {
        ensure!(self.nodes > 1, "one host has no fabric, so it has no {}; its links are gpu0 and so on", quoted(name));
        let switch = || self.switches.iter().position(|it| it == name).map(|at| self.ports() + at as u32);
        numbered(name, "nic", self.ports()).or_else(switch).ok_or_else(|| {
            let gpus = self.gpus() - 1;
            let nics = self.ports() - 1;
            let last = self.vertex_name(self.vertices() as u32 - 1);
            let known =
                format!("gpu0 to gpu{gpus}, nic0 to nic{nics}, and {} to {last}", self.vertex_name(self.ports()));
            error!("the cluster has no {}; it has {known}", quoted(name))
        })
    }
}

fn numbered(name: &str, prefix: &str, count: u32) -> Option<u32> {
    name.strip_prefix(prefix)?.parse().ok().filter(|&number| number < count)
}

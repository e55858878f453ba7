//! A cluster that is ready for questions.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tutti_plan::gpu::Protocol;

use crate::analytical::Tally;
use crate::cluster::Router;
use crate::error::ensure;
use crate::graph::{Fold, Graph, Source};
use crate::schedules::HostMap;
use crate::text::named;
use crate::{Cluster, Constants, Gpu, Library, Operation, Result, Team};

named! {
    /// How flows are timed.
    Fidelity, "fidelity" {
        /// By the load on the busiest links, at any scale.
        Analytical = "analytical",
        /// Event by event, sharing links max-min fairly.
        Flow = "flow",
    }
}

/// What is asked of every call.
#[derive(Clone, Debug)]
pub struct Options {
    /// Who chooses.
    pub library: Library,
    /// How flows are timed.
    pub fidelity: Fidelity,
    /// Overrules the library's algorithm.
    pub algorithm: Option<String>,
    /// A schedule file's algorithm, which outranks that. Every call must fit it.
    pub schedule: Option<tutti_plan::Algorithm>,
    /// Overrules the library's protocol.
    pub protocol: Option<Protocol>,
    /// The most thread blocks of one of Tutti's calls on GPUs, as `TUTTI_GPU_CHANNELS` sets it.
    pub channels: Option<u32>,
    /// Bytes of an element's running sum for each of its own: 2 for 16-bit floats, which Tutti sums as f32.
    pub widening: u32,
    /// The physics.
    pub constants: Constants,
    /// Hears now and then what is being done, and the share of it that is done.
    pub progress: fn(&str, f64),
}

impl Default for Options {
    fn default() -> Self {
        let library = Library::Tutti;
        let fidelity = Fidelity::Analytical;
        let constants = Constants::default();
        Self {
            library,
            fidelity,
            algorithm: None,
            schedule: None,
            protocol: None,
            channels: None,
            widening: 1,
            constants,
            progress: |_, _| {},
        }
    }
}

impl Options {
    pub(crate) fn widening(&self) -> u32 {
        if self.library == Library::Tutti { self.widening } else { 1 }
    }
}

type GraphKey = (*const HostMap, Operation, String, Fold);

/// Answers questions about one cluster.
pub struct Simulator<'a> {
    pub(crate) router: Router<'a>,
    pub(crate) options: Options,
    /// Groups with the same distribution over hosts share one `HostMap`, and so share their graphs.
    host_map: RefCell<Vec<Rc<HostMap>>>,
    graphs: RefCell<FxHashMap<GraphKey, Rc<Graph>>>,
    pub(crate) tallies: RefCell<[Tally; 2]>,
}

impl<'a> Simulator<'a> {
    /// # Errors
    ///
    /// If the fabric is too irregular to route, or an option does not apply.
    pub fn new(cluster: &'a Cluster, options: Options) -> Result<Self> {
        let has_kernels = cluster.gpu != Gpu::None;
        ensure!(
            options.channels.is_none() || (has_kernels && options.library == Library::Tutti),
            "--channels is for Tutti on GPUs"
        );
        ensure!(options.protocol.is_none() || has_kernels, "--protocol is for GPUs");
        let is_tutti = options.library == Library::Tutti;
        ensure!(options.schedule.is_none() || is_tutti, "--schedule is for Tutti, not for --as nccl");
        ensure!(
            !is_tutti || cluster.gpus_per_domain() == cluster.gpus_per_node(),
            "Tutti does not use NVLink between hosts, so it needs a cluster with separate hosts"
        );
        let router = Router::new(cluster, has_kernels && is_tutti)?;
        let tallies = RefCell::new([(); 2].map(|()| Tally::new(router.rates.len())));
        Ok(Self { router, options, host_map: RefCell::default(), graphs: RefCell::default(), tallies })
    }

    /// What is simulated.
    pub fn cluster(&self) -> &'a Cluster {
        self.router.cluster
    }

    /// Groups of GPUs that make the same calls at the same time.
    ///
    /// # Errors
    ///
    /// If there is no group, one is empty, or a GPU does not exist or is named twice.
    pub fn team(&'a self, groups: Vec<Vec<u32>>) -> Result<Team<'a>> {
        ensure!(!groups.is_empty() && groups.iter().all(|group| !group.is_empty()), "a group needs a rank");
        let mut all = groups.concat();
        let gpus = self.cluster().gpus();
        all.sort_unstable();
        ensure!(all[all.len() - 1] < gpus, "there is no rank {} among {gpus}", all[all.len() - 1]);
        if let Some(pair) = all.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(crate::Error(format!("rank {} is named twice", pair[0])));
        }
        Ok(Team::new(self, groups))
    }

    /// All GPUs as one group.
    pub fn everyone(&'a self) -> Team<'a> {
        Team::new(self, vec![(0..self.cluster().gpus()).collect()])
    }

    pub(crate) fn host_map(&self, gpus: &[u32]) -> Rc<HostMap> {
        let host_map = HostMap::new(self.cluster(), gpus);
        let mut known = self.host_map.borrow_mut();
        known.iter().find(|known| ***known == host_map).cloned().unwrap_or_else(|| {
            known.push(Rc::new(host_map));
            known[known.len() - 1].clone()
        })
    }

    pub(crate) fn graph(&self, source: &Source, fold: Fold) -> Result<Rc<Graph>> {
        /// The most messages of the graphs that are kept while another is built.
        const KEPT: usize = 1 << 20;
        let key = (std::ptr::from_ref(source.host_map), source.operation, source.pattern.name(), fold);
        let mut graphs = self.graphs.borrow_mut();
        if !graphs.contains_key(&key) {
            if graphs.values().map(|graph| graph.messages.len()).sum::<usize>() > KEPT {
                graphs.clear();
            }
            graphs.insert(key.clone(), Rc::new(Graph::new(source, fold)?));
        }
        Ok(graphs[&key].clone())
    }
}

//! A cluster that is ready for questions.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tutti_plan::gpu::Protocol;

use crate::analytical::Tally;
use crate::cluster::{GBYTE, Medium, Router};
use crate::error::ensure;
use crate::graph::{Fold, Graph, Source};
use crate::schedules::Seats;
use crate::text::named;
use crate::{Cluster, Constants, Library, Operation, Result, Team};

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
    /// Overrules the library's protocol.
    pub protocol: Option<Protocol>,
    /// Bytes of an element's running sum for each of its own: 2 for 16-bit floats, which Tutti sums as f32.
    pub widening: u32,
    /// The physics.
    pub constants: Constants,
    /// Hears now and then what is being done, and the share of it that is done.
    pub progress: fn(&str, f64),
}

impl Default for Options {
    fn default() -> Self {
        let (library, fidelity, constants) = (Library::Tutti, Fidelity::Analytical, Constants::default());
        Self { library, fidelity, algorithm: None, protocol: None, widening: 1, constants, progress: |_, _| {} }
    }
}

impl Options {
    pub(crate) fn widening(&self) -> u32 {
        if self.library == Library::Tutti { self.widening } else { 1 }
    }
}

/// One direction of a link, or of several that are loaded alike.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct BusyLink {
    /// Such as `nic3 > leaf0`.
    pub name: String,
    /// Its rate.
    pub gb_s: f64,
    /// What it carries.
    pub bytes: f64,
    /// The share of the whole time that this takes at its full rate.
    pub utilisation: f64,
    /// How many links are as busy, itself included.
    pub equals: usize,
}

type GraphKey = (*const Seats, Operation, String, Fold);

/// Answers questions about one cluster.
pub struct Simulator<'a> {
    pub(crate) router: Router<'a>,
    pub(crate) options: Options,
    /// Groups that sit alike share their seats, and so their graphs.
    seats: RefCell<Vec<Rc<Seats>>>,
    graphs: RefCell<FxHashMap<GraphKey, Rc<Graph>>>,
    pub(crate) tallies: RefCell<[Tally; 2]>,
}

impl<'a> Simulator<'a> {
    /// # Errors
    ///
    /// If the fabric is too irregular to route.
    pub fn new(cluster: &'a Cluster, options: Options) -> Result<Self> {
        let router = Router::new(cluster)?;
        let tallies = RefCell::new([(); 2].map(|()| Tally::new(router.rates.len())));
        Ok(Self { router, options, seats: RefCell::default(), graphs: RefCell::default(), tallies })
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
        let (mut all, gpus) = (groups.concat(), self.cluster().gpus());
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

    pub(crate) fn seats(&self, gpus: &[u32]) -> Rc<Seats> {
        let (seats, mut known) = (Seats::new(self.cluster(), gpus), self.seats.borrow_mut());
        known.iter().find(|known| ***known == seats).cloned().unwrap_or_else(|| {
            known.push(Rc::new(seats));
            known[known.len() - 1].clone()
        })
    }

    pub(crate) fn graph(&self, source: &Source, fold: Fold) -> Result<Rc<Graph>> {
        /// The most messages of the graphs that are kept while another is built.
        const KEPT: usize = 1 << 20;
        let key = (std::ptr::from_ref(source.seats), source.operation, source.pattern.name(), fold);
        let mut graphs = self.graphs.borrow_mut();
        if !graphs.contains_key(&key) {
            if graphs.values().map(|graph| graph.messages.len()).sum::<usize>() > KEPT {
                graphs.clear();
            }
            graphs.insert(key.clone(), Rc::new(Graph::new(source, fold)?));
        }
        Ok(graphs[&key].clone())
    }

    /// The busiest links, given the bytes on each. Links of a kind that are equally busy are listed once.
    pub(crate) fn busiest(&self, loads: impl Iterator<Item = (u32, f64)>, time_us: f64) -> Vec<BusyLink> {
        const LISTED: usize = 10;
        let router = &self.router;
        let loads = loads.filter(|&(link, bytes)| bytes > 0.0 && router.medium(link) != Medium::Blocks);
        // Rounding must not tell equals apart.
        let key = |&(link, bytes): &(u32, f64)| {
            let rate = router.rates[link as usize];
            (-(bytes / rate / time_us * 1e3).round() as i64, rate.round() as u64)
        };
        let mut loads: Vec<_> = loads.collect();
        loads.sort_by_cached_key(|load| (key(load), load.0));
        let describe = |equals: &[(u32, f64)]| {
            let ((link, bytes), equals) = (equals[0], equals.len());
            let rate = router.rates[link as usize];
            BusyLink { name: router.name(link), gb_s: rate / GBYTE, bytes, utilisation: bytes / rate / time_us, equals }
        };
        loads.chunk_by(|one, other| key(one) == key(other)).take(LISTED).map(describe).collect()
    }
}

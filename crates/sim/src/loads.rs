//! What links carry over one call or many, and which are busiest.

use serde::Serialize;

use crate::cluster::{GBYTE, Router};

/// One direction of a link, or the thread blocks that send a GPU's data.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct BusyLink {
    /// Such as `nic3 > leaf0` or `gpu0 thread blocks`.
    pub name: String,
    /// The cables that adaptive routing loads alike and that are taken together here, with the named one.
    pub cables: u32,
    /// Its rate.
    pub rate_gb_s: f64,
    /// What it carries.
    pub bytes: f64,
    /// The share of the whole time that this takes at its full rate.
    pub utilization: f64,
    /// How many links are as busy, itself included.
    pub count: usize,
}

/// For each link, its bytes and the microseconds that they take at its full rate.
pub(crate) struct Loads(Vec<[f64; 2]>);

impl Loads {
    pub fn new(router: &Router) -> Self {
        Self(vec![[0.0; 2]; router.rates.len()])
    }

    /// The rate of thread blocks differs from call to call.
    pub fn add(&mut self, link: u32, bytes: f64, rate: f64) {
        let [carried, busy_us] = &mut self.0[link as usize];
        *carried += bytes;
        *busy_us += bytes / rate;
    }

    /// Links of one rate that are equally busy are listed once.
    pub fn busiest(&self, router: &Router, time_us: f64) -> Vec<BusyLink> {
        const LISTED: usize = 10;
        // Rounding must not tell equals apart.
        let keyed = |(link, &[bytes, busy_us]): (u32, &[f64; 2])| {
            (busy_us > 0.0)
                .then(|| ((-(busy_us / time_us * 1e3).round() as i64, (bytes / busy_us).round() as u64), link))
        };
        let mut links: Vec<_> = (0..).zip(&self.0).filter_map(keyed).collect();
        links.sort_unstable();
        let describe = |equals: &[(_, u32)]| {
            let (name, cables) = router.name(equals[0].1);
            let [bytes, busy_us] = self.0[equals[0].1 as usize];
            let rate_gb_s = bytes / busy_us / GBYTE;
            let utilization = busy_us / time_us;
            BusyLink { name, cables, rate_gb_s, bytes, utilization, count: equals.len() }
        };
        links.chunk_by(|one, other| one.0 == other.0).take(LISTED).map(describe).collect()
    }
}

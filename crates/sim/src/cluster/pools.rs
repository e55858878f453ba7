//! Finds the switches that nothing tells apart, such as the spines of a pod.
//!
//! A *pool* is a class of the coarsest partition in which the members of a class have equal cables to every class, and
//! each port is alone. Members are equally far from any port, and adaptive routing loads them alike, so a pool can be
//! routed as one switch. A degraded link takes its ends out of their pools.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashMap;

use super::Cluster;

pub(super) fn scramble(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// For each vertex, the first member of its pool.
pub(super) fn find(cluster: &Cluster) -> Vec<u32> {
    /// Real fabrics settle in as many passes as they have tiers. One that does not gets no pools.
    const MOST_PASSES: usize = 16;
    let ports = cluster.ports();
    let vertices = cluster.vertices() as u32;
    let mut pools: Vec<_> = (0..vertices).map(|vertex| vertex.min(ports)).collect();
    for _ in 0..MOST_PASSES {
        let mut marks = vec![0_u64; pools.len()];
        for cable in &cluster.cables {
            let [one, other] = cable.ends.map(|end| end as usize);
            for (at, far) in [(one, other), (other, one)].into_iter().filter(|&(at, _)| at >= ports as usize) {
                marks[at] =
                    marks[at].wrapping_add(scramble((pools[far], cable.rate.to_bits(), cable.delay_us.to_bits())));
            }
        }
        let mut firsts = FxHashMap::default();
        let first = |vertex: u32| *firsts.entry((pools[vertex as usize], marks[vertex as usize])).or_insert(vertex);
        let finer: Vec<_> = (0..ports).chain((ports..vertices).map(first)).collect();
        if finer == pools {
            return pools;
        }
        pools = finer;
    }
    (0..vertices).collect()
}

//! Where within its host each rank is, and the levels of the hierarchy that follow.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tutti_plan::Rank;
use tutti_settings::LevelChoice;
use tutti_topology::Locality;
use tutti_transport::shm::numa::NumaPlacement;

/// The locality of each rank of a communicator, in two bytes a rank, and in none if all have the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Localities {
    distinct: Box<[Locality]>,
    indices: Box<[u16]>,
    nodes: usize,
}

impl FromIterator<Locality> for Localities {
    fn from_iter<I: IntoIterator<Item = Locality>>(all: I) -> Self {
        let mut known = HashMap::new();
        let mut distinct = Vec::new();
        let index = |locality| {
            let next = || {
                distinct.push(locality);
                distinct.len() - 1
            };
            u16::try_from(*known.entry(locality).or_insert_with(next)).ok()
        };
        match all.into_iter().map(index).collect() {
            Some(indices) if distinct.len() > 1 => {
                let (_, nodes) = numbered(distinct.iter().map(|locality| locality.node));
                Self { distinct: distinct.into(), indices, nodes }
            }
            _ => Self::default(),
        }
    }
}

impl Localities {
    /// Nothing is known if all ranks are alike, since nothing would follow from it.
    pub fn of(&self, rank: Rank) -> Locality {
        let index = self.indices.get(rank as usize);
        index.and_then(|&index| self.distinct.get(usize::from(index))).copied().unwrap_or_default()
    }

    /// Those of the `chosen` ranks, in that order. They stay known, since the ranks share memory with the others too.
    pub fn among(&self, chosen: &[Rank]) -> Self {
        let indices = chosen.iter().filter_map(|&rank| self.indices.get(rank as usize).copied()).collect();
        Self { distinct: self.distinct.clone(), indices, nodes: self.nodes }
    }

    /// On how many NUMA nodes the job's ranks are, with all that are confined to none counted as one more.
    pub fn nodes(&self) -> usize {
        self.nodes.max(1)
    }

    /// Where to put what `reader` reads, if the job's ranks are on several NUMA nodes.
    pub fn numa_placement(&self, reader: Rank) -> Option<NumaPlacement> {
        let of = self.nodes();
        self.of(reader).node.filter(|_| of > 1).map(|node| NumaPlacement { node, of })
    }

    /// A label for each rank at each level: `hosts`, and then those within hosts that the setting allows and that make
    /// a difference. Ranks that are not confined to one node or cache form a group of their own.
    pub fn levels(&self, hosts: Vec<u32>, choice: LevelChoice) -> Vec<Vec<u32>> {
        let keys: [fn(Locality) -> Option<u32>; 2] = [|locality| locality.node, |locality| locality.l3];
        let allowed = match choice {
            _ if self.indices.is_empty() => 0,
            LevelChoice::Off => 0,
            LevelChoice::Numa => 1,
            LevelChoice::Auto | LevelChoice::L3 => 2,
        };
        let mut levels = vec![hosts];
        for key in &keys[..allowed] {
            let outer = &levels[levels.len() - 1];
            let (_, before) = numbered(outer.iter());
            let (labels, groups) = numbered((0..).zip(outer).map(|(rank, outer)| (outer, key(self.of(rank)))));
            if before < groups && groups < labels.len() {
                levels.push(labels);
            }
        }
        levels
    }
}

/// A number for each key, counted in order of appearance, and how many there are.
fn numbered<K: Eq + std::hash::Hash>(keys: impl Iterator<Item = K>) -> (Vec<u32>, usize) {
    let mut numbers = HashMap::new();
    let number = |key| {
        let next = numbers.len() as u32;
        *numbers.entry(key).or_insert(next)
    };
    (keys.map(number).collect(), numbers.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a rank's host, node and cache, with `-` for what is not known.
    fn levels(ranks: &str, choice: LevelChoice) -> Vec<String> {
        let digit = |at: usize| ranks.split(' ').map(move |word| char::from(word.as_bytes()[at]).to_digit(10));
        let localities: Localities = digit(1).zip(digit(2)).map(|(node, l3)| Locality { node, l3 }).collect();
        let levels = localities.levels(digit(0).flatten().collect(), choice);
        levels[1..].iter().map(|labels| labels.iter().map(u32::to_string).collect()).collect()
    }

    #[test]
    fn a_level_counts_only_if_it_divides_a_group_and_leaves_one() {
        let cases: [(&str, &[&str]); 8] = [
            ("0-- 0-- 0--", &[]),
            ("000 011", &[]),
            ("000 000 111 111", &[]),
            ("000 011 000 011", &["0101"]),
            ("000 001 012 013", &["0011"]),
            ("0-0 0-0 0-4 0--", &["0012"]),
            ("000 000 001 012 012", &["00011", "00122"]),
            ("000 000 010 100 110", &["00123"]),
        ];
        cases.iter().for_each(|(ranks, expected)| assert_eq!(levels(ranks, LevelChoice::Auto), *expected, "{ranks}"));
        assert_eq!(levels(cases[6].0, LevelChoice::Numa), ["00011"]);
        assert!(levels(cases[6].0, LevelChoice::Off).is_empty());
    }
}

//! Sets of CPUs or of NUMA nodes, and the two ways in which the kernel writes them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Every id is below this. Linux itself stops at 8,192 CPUs and 1,024 nodes.
pub(crate) const MAX_IDS: u32 = 1 << 15;

/// The numbers of some CPUs or nodes, in order. It prints as the kernel's list, such as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Vec<u32>")]
pub struct IdSet(Vec<u32>);

impl IdSet {
    /// Reads a list such as `0-3,8`.
    pub fn from_list(text: &str) -> Option<Self> {
        let mut ids = Vec::new();
        for range in text.split(',').map(str::trim).filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
            if first > last || last >= MAX_IDS || ids.len() >= MAX_IDS as usize {
                return None;
            }
            ids.extend(first..=last);
        }
        Some(ids.into())
    }

    /// Reads a mask of 32-bit hexadecimal words, the most significant first, such as `ff,00000000`.
    pub fn from_mask(text: &str) -> Option<Self> {
        let words = text.rsplit(',').map(|word| hexadecimal(word).map(u64::from)).collect::<Option<Vec<_>>>()?;
        (words.len() as u32 <= MAX_IDS / 32).then(|| Self::from_words(&words, 32))
    }

    /// The bits that are set in `words` of `width` bits each, the least significant first.
    pub(crate) fn from_words(words: &[u64], width: u32) -> Self {
        let used = (0..).zip(words).filter(|&(_, &word)| word != 0);
        used.flat_map(|(at, word)| (0..width).filter(move |bit| word >> bit & 1 == 1).map(move |bit| at * width + bit))
            .collect()
    }

    /// The set as the kernel's system calls take it.
    pub(crate) fn to_words(&self) -> Vec<u64> {
        let mut words = vec![0; self.0.last().map_or(1, |&last| last as usize / 64 + 1)];
        self.iter().for_each(|id| words[id as usize / 64] |= 1 << (id % 64));
        words
    }

    /// The ids, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    /// The lowest id.
    pub fn first(&self) -> Option<u32> {
        self.0.first().copied()
    }

    /// How many ids there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `id` is one of them.
    pub fn contains(&self, id: u32) -> bool {
        self.0.binary_search(&id).is_ok()
    }

    /// The ids that are in both.
    pub fn and(&self, other: &Self) -> Self {
        Self(self.iter().filter(|&id| other.contains(id)).collect())
    }

    /// Whether any id is in both.
    pub fn meets(&self, other: &Self) -> bool {
        self.iter().any(|id| other.contains(id))
    }

    /// Whether there are ids, and all of them are in `other`.
    pub fn is_within(&self, other: &Self) -> bool {
        !self.is_empty() && self.iter().all(|id| other.contains(id))
    }
}

/// A hexadecimal number, with or without `0x`.
pub(crate) fn hexadecimal(text: &str) -> Option<u32> {
    let text = text.trim();
    u32::from_str_radix(text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text), 16).ok()
}

impl From<Vec<u32>> for IdSet {
    fn from(mut ids: Vec<u32>) -> Self {
        ids.sort_unstable();
        ids.dedup();
        Self(ids)
    }
}

impl FromIterator<u32> for IdSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Vec::from_iter(ids).into()
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|&low, &high| high - low == 1).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        out.pad(&if self.is_empty() { "none".into() } else { Vec::from_iter(runs).join(",") })
    }
}

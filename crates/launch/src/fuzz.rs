//! What the property tests of the parsers share.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// The same cases on every run, and no file of past failures.
pub fn config() -> ProptestConfig {
    ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// `valid` with a few stretches replaced. Wholly random bytes would seldom get past a parser's first check.
pub fn damaged(valid: impl Into<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let valid = valid.into();
    let byte = prop_oneof![any::<u8>(), select(&b"\0\xff\n =-019af"[..])];
    let edit = (any::<Index>(), 0..4usize, prop::collection::vec(byte, 0..4));
    prop::collection::vec(edit, 1..4).prop_map(move |edits| {
        edits.into_iter().fold(valid.clone(), |mut bytes, (place, removed, inserted)| {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + removed), inserted);
            bytes
        })
    })
}

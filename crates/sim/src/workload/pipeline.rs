//! The order in which a stage takes microbatches: one forward, one backward (1F1B), interleaved or not.
//!
//! **Source:** Narayanan and others, "Efficient large-scale language model training on GPU clusters using Megatron-LM",
//! 2021.

/// One microbatch going one way through one of the workload's parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pass {
    pub microbatch: u32,
    pub part: u32,
    pub is_backward: bool,
}

/// Microbatches go through a stage's parts in rounds of at least as many as there are stages. This is their number.
fn rounds(stages: u32, microbatches: u32) -> u32 {
    (microbatches / stages).max(1)
}

/// The forward passes that a stage makes before it alternates with backward ones.
pub(super) fn warm_up(stage: u32, stages: u32, interleave: u32, microbatches: u32) -> u64 {
    let later = u64::from(stages - 1 - stage);
    let longest = u64::from(microbatches.div_ceil(rounds(stages, microbatches)));
    let ahead = if interleave == 1 { later } else { 2 * later + u64::from(interleave - 1) * longest };
    ahead.min(u64::from(microbatches) * u64::from(interleave))
}

pub(super) fn passes(stage: u32, stages: u32, interleave: u32, microbatches: u32) -> Vec<Pass> {
    let rounds = rounds(stages, microbatches);
    let start = move |round: u32| round * (microbatches / rounds) + round.min(microbatches % rounds);
    let in_order = |is_backward: bool| {
        let laps = (0..rounds).flat_map(move |round| (0..interleave).map(move |lap| (round, lap)));
        laps.flat_map(move |(round, lap)| {
            let part = stage + stages * if is_backward { interleave - 1 - lap } else { lap };
            (start(round)..start(round + 1)).map(move |microbatch| Pass { microbatch, part, is_backward })
        })
    };
    let mut forward = in_order(false);
    let mut all: Vec<_> = forward.by_ref().take(warm_up(stage, stages, interleave, microbatches) as usize).collect();
    for backward in in_order(true) {
        all.extend(forward.next());
        all.push(backward);
    }
    all
}

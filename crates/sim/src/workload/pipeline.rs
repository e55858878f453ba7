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

/// With `interleave` above one, the stages must divide the microbatches.
pub(super) fn passes(stage: u32, stages: u32, interleave: u32, microbatches: u32) -> Vec<Pass> {
    // Microbatches go through a stage's parts in batches of as many as there are stages.
    let pass = |number: u32, is_backward: bool| {
        let microbatch = number / (stages * interleave) * stages + number % stages;
        let lap = number / stages % interleave;
        Pass { microbatch, part: stage + stages * if is_backward { interleave - 1 - lap } else { lap }, is_backward }
    };
    let later = stages - 1 - stage;
    let total = microbatches * interleave;
    let ahead = if interleave == 1 { later } else { 2 * later + (interleave - 1) * stages }.min(total);
    let pair = |number: u32| {
        [(number < total).then(|| pass(number, false)), number.checked_sub(ahead).map(|it| pass(it, true))]
    };
    (0..total + ahead).flat_map(pair).flatten().collect()
}

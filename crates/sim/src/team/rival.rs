//! Where NCCL's cost model chooses badly, finds the choice that it passes over.

use serde::Serialize;

use super::{Prediction, Share, Team};
use crate::{Choice, Operation, Result};

/// An algorithm and a protocol that NCCL's cost model passes over, though they are faster.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Rival {
    /// What `NCCL_ALGO` and `NCCL_PROTO` would have to force.
    #[serde(flatten)]
    pub choice: Choice,
    /// What the call would then take.
    pub time_us: f64,
}

impl Team<'_> {
    /// The fastest of NCCL's other choices for the slowest groups, if the predicted call takes a fifth longer than it.
    pub(crate) fn rival(&self, operation: Operation, prediction: &Prediction) -> Result<Option<Rival>> {
        const WORTH_TELLING: f64 = 1.2;
        /// Unrolling an algorithm for over so many ranks is slow.
        const FEW_RANKS: u32 = 2048;
        /// It is then not done if NCCL expects the algorithm to take so many times the predicted time.
        const HOPELESS: f64 = 1.5;
        let constants = &self.simulator.options.constants;
        let mut slowest = None::<(Share, f64)>;
        for share in self.shares(operation, prediction.bytes)?.into_iter().filter(|_| prediction.bytes > 0) {
            let time_us = self.profile(&share)?.time_us(constants, &share.call);
            if slowest.as_ref().is_none_or(|&(_, longest_us)| time_us > longest_us) {
                slowest = Some((share, time_us));
            }
        }
        let Some((chosen, chosen_us)) = slowest else { return Ok(None) };
        let request = self.request(chosen.part, operation, prediction.bytes);
        let mut best = None::<Rival>;
        for (decision, expected_us) in request.alternatives()? {
            let is_costly = decision.pattern != chosen.decision.pattern && chosen.part.host_map.ranks() > FEW_RANKS;
            if is_costly && expected_us > HOPELESS * chosen_us {
                continue;
            }
            let other = self.share(chosen.part, &request, decision);
            // What the other groups or the flow fidelity add to the call, they add to its rival.
            let time_us = self.profile(&other)?.time_us(constants, &other.call) * prediction.time_us / chosen_us;
            if time_us < best.as_ref().map_or(prediction.time_us / WORTH_TELLING, |best| best.time_us) {
                best = Some(Rival { choice: other.decision.choice(), time_us });
            }
        }
        Ok(best)
    }
}

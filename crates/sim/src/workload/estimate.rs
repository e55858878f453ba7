//! A step's time by a formula, for searches that try thousands of steps.
//!
//! It takes the first stage's calls for those of every stage, and lets no calls contend.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::{Action, Call, Task, Workload};
use crate::{Axis, Operation, Result, Simulator, Team};

/// Times calls for workloads that all have the same groups, and remembers them.
pub(crate) struct Timer<'a> {
    simulator: &'a Simulator<'a>,
    teams: BTreeMap<Axis, Team<'a>>,
    times_us: FxHashMap<Call, f64>,
}

impl<'a> Timer<'a> {
    pub fn new(simulator: &'a Simulator<'a>) -> Self {
        Self { simulator, teams: BTreeMap::new(), times_us: FxHashMap::default() }
    }

    fn call_us(&mut self, workload: &Workload, call: Call) -> Result<f64> {
        if call.bytes == 0 || workload.parallelism.size(call.axis) == 1 {
            return Ok(0.0);
        }
        match self.times_us.entry(call) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(unknown) => {
                let first = || Team::new(self.simulator, workload.groups(0, call.axis, false));
                let team = self.teams.entry(call.axis).or_insert_with(first);
                Ok(*unknown.insert(team.time(call.operation, call.bytes, &drop)?.time_us))
            }
        }
    }

    /// What a stage waits for in some tasks.
    fn tasks_us(&mut self, workload: &Workload, tasks: &[Task]) -> Result<f64> {
        let mut sum_us = 0.0;
        for task in tasks {
            sum_us += match task.action {
                Action::Compute(time_us) => time_us,
                Action::Block(call, overlap) => overlap.exposed_us(self.call_us(workload, call)?),
                _ => 0.0,
            };
        }
        Ok(sum_us)
    }

    /// How long the first stage's gradient calls outlast its last backward pass.
    fn tail_us(&mut self, workload: &Workload) -> Result<f64> {
        let stages = workload.parallelism.size(Axis::Pipeline);
        let mut left_us = 0.0_f64;
        for part in workload.parts.iter().step_by(stages as usize).rev() {
            // Other microbatches pass this part before the last one does.
            let others = f64::from(stages.min(workload.microbatches) - 1);
            left_us = (left_us - others * self.tasks_us(workload, &part[1])?).max(0.0);
            for task in part[1].chunks(1) {
                left_us = (left_us - self.tasks_us(workload, task)?).max(0.0);
                if let Action::Start(call) | Action::StartLast(call) = task[0].action {
                    left_us += self.call_us(workload, call)?;
                }
            }
        }
        Ok(left_us)
    }

    pub fn estimate_us(&mut self, workload: &Workload) -> Result<f64> {
        let stages = workload.parallelism.size(Axis::Pipeline) as usize;
        let interleave = (workload.parts.len() / stages) as f64;
        let microbatches = f64::from(workload.microbatches);
        let send = Call { axis: Axis::Pipeline, operation: Operation::Send, bytes: workload.boundary_bytes };
        let sends_us = 2.0 * self.call_us(workload, send)?;
        let mut stages_us = vec![0.0; stages];
        for (at, part) in workload.parts.iter().enumerate() {
            stages_us[at % stages] += self.tasks_us(workload, &part[0])? + self.tasks_us(workload, &part[1])?;
        }
        let slowest_us = stages_us.iter().copied().fold(0.0, f64::max);
        // One microbatch's way through all parts and back.
        let trip_us = stages_us.iter().sum::<f64>() + (workload.parts.len() - 1) as f64 * sends_us;
        let busy_us = microbatches * slowest_us.max(trip_us / stages as f64) + (trip_us - slowest_us) / interleave;
        let passes_us = busy_us.max(trip_us + (microbatches - 1.0) * slowest_us / interleave);
        let around_us = self.tasks_us(workload, &workload.before)? + self.tasks_us(workload, &workload.after)?;
        Ok(passes_us + self.tail_us(workload)? + around_us)
    }
}

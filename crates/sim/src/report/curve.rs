//! One collective over sizes, for charts and tables.

use std::collections::BTreeSet;

use crate::workload::{Step, Workload};
use crate::{Axis, Prediction, Result, Simulator};

/// One collective in one kind of group, over sizes.
pub struct Curve {
    /// What the legend says.
    pub name: String,
    /// In any order.
    pub points: Vec<Prediction>,
}

impl Curve {
    /// The curves of a step's costliest kinds of call, from 64 KiB to 4 GiB.
    ///
    /// # Errors
    ///
    /// If one of the calls is too large for the simulator's fidelity.
    pub fn of_step<'a>(workload: &Workload, step: &Step, simulator: &'a Simulator<'a>) -> Result<Vec<Self>> {
        let mut seen = BTreeSet::new();
        let mut curves = Vec::<Self>::new();
        for call in step.calls.iter().filter(|call| seen.insert((call.group, call.collective))).take(8) {
            let stage = if call.group == Axis::Pipeline { 0 } else { step.busiest_stage as u32 };
            let team = simulator.team(workload.groups(stage, call.group, false))?;
            let points = (16..=32).map(|power| team.time(call.collective, 1 << power, &drop));
            let points = points.collect::<Result<Vec<_>>>()?;
            let name = format!("{} group's {}", super::group(call.group), call.collective);
            // One line stands for curves that would hide each other.
            let is_near = |(one, other): (&Prediction, &Prediction)| (one.time_us / other.time_us - 1.0).abs() < 0.005;
            match curves.iter_mut().find(|curve| curve.points.iter().zip(&points).all(is_near)) {
                Some(equal) => equal.name += &format!(" and {name}"),
                None => curves.push(Self { name, points }),
            }
        }
        Ok(curves)
    }
}

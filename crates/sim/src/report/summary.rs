//! The conclusion of a report: the few figures that a decision rests on, and what they leave out.

use super::{amount, percent, size, time};
use crate::workload::{Breakdown, Forecast, Step};
use crate::{Operation, Prediction};

/// One figure: what it is, its text, and the number by which two are compared.
pub(super) type Figure = (String, String, f64);

/// The figures of one step on one cluster.
pub struct Summary {
    /// What sets it apart from those that it is compared with.
    pub name: String,
    pub(super) figures: Vec<Figure>,
    pub(super) breakdown: Breakdown,
    forecast: Option<Forecast>,
}

fn tokens(count: f64) -> String {
    let units = [(1e12, " trillion"), (1e9, " billion"), (1e6, " million")];
    let (scale, unit) = units.into_iter().find(|&(scale, _)| count >= scale).unwrap_or((1.0, ""));
    format!("{}{unit} tokens", (count / scale * 100.0).round() / 100.0)
}

impl Summary {
    /// `breakdown` is of the busiest stage. One of SimAI's files has no forecast.
    pub fn new(name: &str, total_us: f64, breakdown: &Breakdown, forecast: Option<Forecast>) -> Self {
        let mut figures = vec![("step time".into(), time(total_us), total_us)];
        let counted = |label: String, value: f64| (label, amount(value), value);
        if let Some(Forecast {
            tokens_per_s,
            teraflops,
            utilization,
            memory_gib,
            memory,
            days,
            gpu_hours,
            tokens: count,
        }) = forecast
        {
            figures.extend([
                ("share of peak (MFU)".into(), percent(utilization), utilization),
                (
                    "memory of a GPU".into(),
                    format!("{:.0} of {} GiB", memory_gib.ceil(), memory.capacity_gib),
                    memory_gib,
                ),
                counted(format!("days for {}", tokens(count)), days),
                counted("GPU-hours for them".into(), gpu_hours),
                counted("tokens a second".into(), tokens_per_s),
                counted("TFLOP/s of a GPU".into(), teraflops),
            ]);
        } else {
            let computing = breakdown.compute_us / total_us.max(f64::MIN_POSITIVE);
            figures.push(("share spent computing".into(), percent(computing), computing));
        }
        Self { name: name.into(), figures, breakdown: breakdown.clone(), forecast }
    }

    /// Why the step cannot run, if so.
    pub fn warning(&self) -> Option<String> {
        let memory = self.forecast?.memory;
        let remedy = "recompute, shard or split the model more; `tutti sim sweep` finds layouts that fit";
        let needed_gib = memory.total_gib().ceil();
        (!memory.fits())
            .then(|| format!("a GPU would need about {needed_gib} GiB, and has {}: {remedy}", memory.capacity_gib))
    }

    /// A sentence on how this differs from `other`. Batches may differ, so a model's steps are compared by the run.
    pub fn against(&self, other: &Self) -> String {
        let (what, ratio) = match self.forecast.zip(other.forecast) {
            Some((own, theirs)) => ("the run", own.days / theirs.days),
            None => ("a step", self.figures[0].2 / other.figures[0].2),
        };
        let change = match (ratio - 1.0).abs() {
            apart if apart >= 0.0005 => {
                format!("{} {}", percent(apart), if ratio > 1.0 { "longer" } else { "less time" })
            }
            _ => "the same time".into(),
        };
        let mut letters = self.name.chars();
        let name: String = letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect();
        format!("{name}, {what} takes {change}.")
    }
}

fn rival_note(what: &str, prediction: &Prediction) -> Option<String> {
    let Prediction { choice, time_us, bytes, .. } = prediction;
    prediction.rival.as_ref().map(|rival| {
        format!(
            "for {what} of {}, NCCL picks {} with {} ({}), but {} with {} would take {}",
            size(*bytes as f64),
            choice.algorithm,
            choice.protocol.name(),
            time(*time_us),
            rival.choice.algorithm,
            rival.choice.protocol.name(),
            time(rival.time_us)
        )
    })
}

/// A note for each size at which NCCL chooses badly.
pub fn rival_notes(operation: Operation, predictions: &[Prediction]) -> Vec<String> {
    predictions.iter().filter_map(|prediction| rival_note(&format!("the {operation}"), prediction)).collect()
}

/// The same for the calls that take over a hundredth of a step.
pub fn step_notes(step: &Step) -> Vec<String> {
    let costly = step.calls.iter().filter(|call| call.total_us > 0.01 * step.total_us);
    let overloaded = step.links.first().filter(|link| link.utilization > 1.001).map(|link| {
        let least = time(link.utilization * step.total_us);
        format!("stages share {} but do not contend for it here, so the real step takes at least {least}", link.name)
    });
    costly
        .filter_map(|call| {
            rival_note(&format!("the {} group's {}", super::group(call.group), call.collective), &call.alone)
        })
        .chain(overloaded)
        .collect()
}

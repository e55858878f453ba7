//! The tables that the terminal and the page share.

use std::fmt;

use super::curve::Curve;
use super::{Summary, amount, escaped, percent, size, time};
use crate::fit::Score;
use crate::workload::{Breakdown, Dropped, Layout, Memory, Step};
use crate::{Axis, BusyLink, Prediction};

/// Rows of text under headings. It prints in columns.
pub struct Table {
    /// A heading that starts with `<` is of a column of words, which keeps to the left.
    headings: Vec<String>,
    rows: Vec<Vec<String>>,
}

/// The parts of a stage's time, by name.
pub(super) fn parts(breakdown: &Breakdown) -> Vec<(String, f64)> {
    let name = |axis: Axis| match axis {
        Axis::Pipeline => "pipeline bubble and sends".into(),
        Axis::ExpertData => "data-parallel calls of experts".into(),
        Axis::ExpertTensor => "tensor-parallel calls of experts".into(),
        _ => format!("{axis}-parallel calls"),
    };
    let exposed = breakdown.exposed_us.iter().map(|(&axis, &time_us)| (name(axis), time_us));
    [("computation".into(), breakdown.compute_us)].into_iter().chain(exposed).collect()
}

fn change(before: f64, after: f64) -> String {
    if before > 0.0 { format!("{:+.1} %", (1000.0 * (after / before - 1.0)).round() / 10.0 + 0.0) } else { "-".into() }
}

impl Table {
    fn new<T, const N: usize>(
        headings: &'static [&'static str; N],
        items: impl IntoIterator<Item = T>,
        row: impl Fn(T) -> [String; N],
    ) -> Self {
        Self {
            headings: headings.map(String::from).into(),
            rows: items.into_iter().map(|item| row(item).into()).collect(),
        }
    }

    /// A row for each size.
    pub fn of_predictions(predictions: &[Prediction]) -> Self {
        let headings = &[
            "bytes",
            "size",
            "time (µs)",
            "algbw (GB/s)",
            "busbw (GB/s)",
            "channels",
            "threads",
            "<protocol",
            "<algorithm",
        ];
        Self::new(headings, predictions, |Prediction { bytes, time_us, algbw_gb_s, busbw_gb_s, choice, .. }| {
            let [time, algbw, busbw] = [time_us, algbw_gb_s, busbw_gb_s].map(|value| format!("{value:.2}"));
            let [channels, threads] = [choice.channels, choice.threads].map(|count| count.to_string());
            [
                bytes.to_string(),
                size(*bytes as f64),
                time,
                algbw,
                busbw,
                channels,
                threads,
                choice.protocol.name().into(),
                choice.algorithm.clone(),
            ]
        })
    }

    /// Where the busiest stage's time goes.
    pub fn of_breakdown(step: &Step) -> Self {
        let parts = parts(&step.stages[step.busiest_stage]).into_iter().filter(|&(_, time_us)| time_us > 0.0);
        Self::new(&["<spent on", "time", "share"], parts, |(name, time_us)| {
            [name, time(time_us), percent(time_us / step.total_us)]
        })
    }

    /// The busiest stage's costliest calls.
    pub fn of_calls(step: &Step) -> Self {
        let headings = &["<group", "<collective", "size", "calls", "alone", "in all", "busbw (GB/s)", "<algorithm"];
        Self::new(headings, step.calls.iter().take(20), |call| {
            let Prediction { bytes, time_us, busbw_gb_s, choice, .. } = &call.alone;
            let group = super::group(call.group).to_string();
            let collective = call.collective.to_string();
            let count = call.count.to_string();
            let algorithm = format!("{}, {}", choice.algorithm, choice.protocol.name());
            [
                group,
                collective,
                size(*bytes as f64),
                count,
                time(*time_us),
                time(call.total_us),
                format!("{busbw_gb_s:.1}"),
                algorithm,
            ]
        })
    }

    /// A row for each kind of busy link.
    pub fn of_links(links: &[BusyLink]) -> Self {
        Self::new(&["<link", "busy", "carries", "rate (GB/s)", "links this busy"], links, |link| {
            [
                if link.cables > 1 {
                    format!("{} and {} like it", link.name, link.cables - 1)
                } else {
                    link.name.clone()
                },
                percent(link.utilization),
                size(link.bytes),
                format!("{:.1}", link.rate_gb_s),
                link.count.to_string(),
            ]
        })
    }

    /// The figures of one step, or of several side by side with their change from the first.
    pub fn of_summaries(summaries: &[Summary]) -> Self {
        let mut headings = vec!["<".to_owned()];
        let mut rows: Vec<_> = summaries[0].figures.iter().map(|(label, ..)| vec![label.clone()]).collect();
        for (at, summary) in summaries.iter().enumerate() {
            headings.push(summary.name.trim_start_matches('<').into());
            headings.extend((at > 0).then(|| "change".into()));
            for ((row, (_, text, value)), (_, _, first)) in
                rows.iter_mut().zip(&summary.figures).zip(&summaries[0].figures)
            {
                row.push(text.clone());
                row.extend((at > 0).then(|| change(*first, *value)));
            }
        }
        Self { headings, rows }
    }

    /// The times of the same sizes on two clusters.
    pub fn of_curves([first, second]: &[Curve; 2]) -> Self {
        let row = |(one, other): (&Prediction, &Prediction)| {
            vec![size(one.bytes as f64), time(one.time_us), time(other.time_us), change(one.time_us, other.time_us)]
        };
        let headings = vec!["size".into(), first.name.clone(), second.name.clone(), "change".into()];
        Self { headings, rows: first.points.iter().zip(&second.points).map(row).collect() }
    }

    /// What the fullest GPU holds.
    pub fn of_memory(memory: &Memory) -> Self {
        let parts = [
            ("weights", memory.weights_gib),
            ("gradients", memory.gradients_gib),
            ("optimiser", memory.optimizer_gib),
            ("activations", memory.activations_gib),
            ("CUDA and libraries", memory.reserve_gib),
        ];
        Self::new(&["<memory for", "GiB", "of the GPU"], parts, |(name, gib)| {
            [name.into(), format!("{gib:.1}"), percent(gib / memory.capacity_gib)]
        })
    }

    /// A row for each layout. The sizes are headed by their flags.
    pub fn of_layouts(layouts: &[Layout]) -> Self {
        let headings = &[
            "#",
            "tp",
            "pp",
            "cp",
            "dp",
            "ep",
            "etp",
            "interleave",
            "micro batch",
            "<recompute",
            "<sharding",
            "step",
            "tokens/s",
            "of peak",
            "calls",
            "bubble",
            "GiB",
        ];
        let mut table = Self::new(headings, layouts.iter().enumerate(), |(at, layout)| {
            let Layout { parallelism: groups, training, forecast, breakdown, total_us, .. } = layout;
            let size = |axis| groups.size(axis).to_string();
            let bubble = breakdown.exposed_us[&Axis::Pipeline] / total_us;
            [
                (at + 1).to_string(),
                size(Axis::Tensor),
                size(Axis::Pipeline),
                size(Axis::Context),
                groups.replicas().to_string(),
                size(Axis::Expert),
                size(Axis::ExpertTensor),
                training.interleave.to_string(),
                training.micro_batch.to_string(),
                training.recompute.to_string(),
                training.sharding.to_string(),
                time(*total_us),
                amount(forecast.tokens_per_s),
                percent(forecast.utilization),
                percent((1.0 - bubble - breakdown.compute_us / total_us).max(0.0)),
                percent(bubble),
                format!("{:.0}", forecast.memory_gib.ceil()),
            ]
        });
        let is_folded = |it: &Layout| {
            it.parallelism.size(Axis::Expert) > 1
                || it.parallelism.size(Axis::ExpertTensor) != it.parallelism.size(Axis::Tensor)
        };
        if !layouts.iter().any(is_folded) {
            for cells in table.rows.iter_mut().chain([&mut table.headings]) {
                cells.drain(5..7);
            }
        }
        table
    }

    /// Up to `most` of the sets of sizes that were dropped for each cause, the nearest first.
    pub fn of_dropped(dropped: &[Dropped], most: usize) -> Self {
        let mut rows = Vec::new();
        for alike in dropped.chunk_by(|one, other| one.cause == other.cause) {
            rows.extend(alike.iter().take(most).map(|set| [set.parallelism.to_string(), set.why.clone()]));
            let cause = match alike[0].cause {
                "slower" => "are estimated to be slower still",
                "context" => "gain as little by short parts of a sample",
                "memory" => "need more memory still",
                _ => "do not divide the model or the batch",
            };
            rows.extend((alike.len() > most).then(|| [format!("{} more", alike.len() - most), cause.into()]));
        }
        Self::new(&["<dropped", "<why"], rows, |row| row)
    }

    /// A row for each measurement.
    pub fn of_scores(scores: &[Score]) -> Self {
        Self::new(&["<measurement", "error", "from 64 MiB", "<simulated on"], scores, |score| {
            [
                tutti_sys::text::plain(&score.name),
                percent(score.error / 100.0),
                score.large_error.map_or("-".into(), |it| percent(it / 100.0)),
                score.cluster.clone().unwrap_or_default(),
            ]
        })
    }

    pub(super) fn html(&self) -> String {
        let row = |tag: &str, cells: Vec<&str>| {
            let cell = |(cell, heading): (&str, &String)| {
                format!("<{tag}{}>{}</{tag}>", if heading.starts_with('<') { " class=word" } else { "" }, escaped(cell))
            };
            format!("<tr>{}</tr>\n", cells.into_iter().zip(&self.headings).map(cell).collect::<String>())
        };
        let rows: String =
            self.lines().enumerate().map(|(at, cells)| row(if at == 0 { "th" } else { "td" }, cells)).collect();
        format!("<div class=scroll><table>\n{rows}</table></div>\n")
    }

    fn lines(&self) -> impl Iterator<Item = Vec<&str>> {
        let headings = self.headings.iter().map(|heading| heading.trim_start_matches('<')).collect();
        [headings].into_iter().chain(self.rows.iter().map(|row| row.iter().map(String::as_str).collect()))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&tutti_sys::text::table(&self.headings, &self.rows))
    }
}

//! The tables that the terminal and the page share.

use std::fmt;

use super::{escaped, percent, size, time};
use crate::fit::Score;
use crate::workload::{Breakdown, Step, Sweep};
use crate::{Axis, BusyLink, Prediction};

/// Rows of text under headings. It prints in columns.
pub struct Table {
    /// A heading that starts with `<` is of a column of words, which keeps to the left.
    headings: &'static [&'static str],
    rows: Vec<Vec<String>>,
}

/// The parts of a stage's time, by name.
pub(super) fn parts(breakdown: &Breakdown) -> Vec<(String, f64)> {
    let name =
        |axis: Axis| if axis == Axis::Pipeline { "pipeline bubble and sends".into() } else { format!("{axis} groups") };
    let exposed = breakdown.exposed_us.iter().map(|(&axis, &time_us)| (name(axis), time_us));
    [("computation".into(), breakdown.compute_us)].into_iter().chain(exposed).collect()
}

impl Table {
    fn new<T, const N: usize>(
        headings: &'static [&'static str; N],
        items: impl IntoIterator<Item = T>,
        row: impl Fn(T) -> [String; N],
    ) -> Self {
        Self { headings, rows: items.into_iter().map(|item| row(item).into()).collect() }
    }

    /// A row for each size.
    pub fn of_predictions(predictions: &[Prediction]) -> Self {
        let headings =
            &["bytes", "time (µs)", "algbw (GB/s)", "busbw (GB/s)", "channels", "threads", "<protocol", "<algorithm"];
        Self::new(headings, predictions, |Prediction { bytes, time_us, algbw_gb_s, busbw_gb_s, choice, .. }| {
            let [time, algbw, busbw] = [time_us, algbw_gb_s, busbw_gb_s].map(|value| format!("{value:.2}"));
            let [channels, threads] = [choice.channels, choice.threads].map(|count| count.to_string());
            [
                bytes.to_string(),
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
            let group = call.group.to_string();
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
        Self::new(&["<link", "busy", "carries", "rate (GB/s)", "links as busy"], links, |link| {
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

    /// A row for each layout.
    pub fn of_sweep(sweep: &Sweep) -> Self {
        let headings = &[
            "tensor",
            "pipeline",
            "data",
            "expert",
            "microbatches",
            "step",
            "tokens/s",
            "of peak",
            "exposed calls",
            "bubble",
            "memory (GiB)",
        ];
        Self::new(headings, &sweep.layouts, |layout| {
            let [tensor, pipeline, data, expert] = [Axis::Tensor, Axis::Pipeline, Axis::Data, Axis::Expert]
                .map(|axis| layout.parallelism.size(axis).to_string());
            let bubble = layout.breakdown.exposed_us[&Axis::Pipeline] / layout.total_us;
            let calls = (1.0 - bubble - layout.breakdown.compute_us / layout.total_us).max(0.0);
            let [peak, calls, bubble] = [layout.utilization, calls, bubble].map(percent);
            let memory = format!("{:.0}", layout.memory_gib);
            [
                tensor,
                pipeline,
                data,
                expert,
                layout.microbatches.to_string(),
                time(layout.total_us),
                format!("{:.0}", layout.tokens_per_s),
                peak,
                calls,
                bubble,
                memory,
            ]
        })
    }

    /// A row for each measured table.
    pub fn of_scores(scores: &[Score]) -> Self {
        Self::new(&["<table", "error", "from 64 MiB"], scores, |score| {
            [
                score.name.clone(),
                percent(score.error / 100.0),
                score.large_error.map_or("-".into(), |it| percent(it / 100.0)),
            ]
        })
    }

    pub(super) fn html(&self) -> String {
        let row = |tag: &str, cells: Vec<&str>| {
            let cell = |(cell, heading): (&str, &&str)| {
                format!("<{tag}{}>{}</{tag}>", if heading.starts_with('<') { " class=word" } else { "" }, escaped(cell))
            };
            format!("<tr>{}</tr>\n", cells.into_iter().zip(self.headings).map(cell).collect::<String>())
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
        out.write_str(&tutti_sys::text::table(self.headings, &self.rows))
    }
}

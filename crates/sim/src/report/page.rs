//! One HTML file, with no script and nothing to fetch.

use super::{Curve, Summary, Table, charts, escaped};
use crate::workload::{Memory, Step, Sweep};
use crate::{Axis, BusyLink, Parallelism};

/// A report in the making. Its parts stand in the order in which they are added.
pub struct Page(String);

impl Page {
    /// Starts with a title, and a line below it.
    pub fn new(title: &str, subtitle: &str) -> Self {
        let [title, subtitle] = [title, subtitle].map(escaped);
        let style = include_str!("page.css");
        Self(format!(
            "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n<meta name=viewport content='width=device-width'>\n\
             <link rel=icon href='data:,'>\n<title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n\
             <p>{subtitle}</p>\n"
        ))
    }

    fn add(mut self, html: &str) -> Self {
        self.0 += html;
        self
    }

    fn section(self, heading: &str, about: &str, body: &str) -> Self {
        self.add(&format!("<h2>{}</h2>\n<p>{}</p>\n{body}", escaped(heading), escaped(about)))
    }

    /// Adds the figures of the step `own` and the sentences on their `accuracy`. Two steps then stand side by side.
    #[must_use]
    pub fn conclusion(mut self, summaries: &[Summary], own: usize, accuracy: &[String]) -> Self {
        for summary in summaries {
            let name = if summaries.len() > 1 { format!(" ({})", summary.name) } else { String::new() };
            let warning = summary.warning().map(|text| escaped(&format!("Does not fit{name}: {text}.")));
            self.0.extend(warning.map(|text| format!("<p class=warning>{text}</p>\n")));
        }
        let card =
            |(label, text, _): &(String, String, f64)| format!("<div><b>{}</b>{}</div>", escaped(text), escaped(label));
        let cards: String = summaries[own].figures.iter().take(5).map(card).collect();
        self = self.add(&format!("<div class=cards>{cards}</div>\n"));
        self.0.extend(accuracy.iter().map(|line| format!("<p class=accuracy>{}.</p>\n", escaped(line))));
        let [first, second] = summaries else { return self };
        let bars = charts::bars(&[first, second].map(|summary| (summary.name.clone(), &summary.breakdown)));
        let verdict = format!("<p class=verdict>{}</p>\n", escaped(&second.against(first)));
        self.add(&verdict).add(&Table::of_summaries(summaries).html()).add(&bars)
    }

    /// Adds what was simulated, how far to trust it, and the command that made the page.
    #[must_use]
    pub fn basis(self, lines: &[String], command: &str) -> Self {
        let items: String = lines.iter().map(|line| format!("<li>{}\n", escaped(line))).collect();
        self.add(&format!("<h2>What was simulated</h2>\n<ul>\n{items}</ul>\n<pre>{}</pre>\n", escaped(command)))
    }

    /// Adds the step's breakdown, its pipeline and its calls.
    #[must_use]
    pub fn step(mut self, step: &Step) -> Self {
        let stages = step.stages.iter().enumerate().step_by(step.stages.len().div_ceil(32));
        let bars = charts::bars(&stages.map(|(at, stage)| (format!("stage {at}"), stage)).collect::<Vec<_>>());
        let about = format!(
            "Calls count only as far as computation does not hide them. The table is of stage {}, the busiest.",
            step.busiest_stage
        );
        self = self.section("Where the step's time goes", &about, &(bars + &Table::of_breakdown(step).html()));
        if step.stages.len() > 1 {
            let about = format!("{} microbatches. In the gaps a stage waits for another.", step.microbatches);
            self = self.section("The pipeline", &about, &charts::timeline(step));
        }
        if step.calls.is_empty() {
            return self;
        }
        let about =
            "In all, a call counts without the part that a layer's computation hides. Calls that overlap share links.";
        self.section("Calls", about, &Table::of_calls(step).html())
    }

    /// Adds what the fullest GPU holds.
    #[must_use]
    pub fn memory(self, memory: &Memory) -> Self {
        let about = format!("An estimate for a GPU of stage {}, the fullest.", memory.stage);
        self.section("Memory", &about, &Table::of_memory(memory).html())
    }

    /// Adds curves of bandwidth and of time. `limit_gb_s` is the bus bandwidth that would fill the busiest link.
    #[must_use]
    pub fn curves(self, curves: &[Curve], limit_gb_s: Option<f64>) -> Self {
        if curves.iter().all(|curve| curve.points.iter().all(|point| point.bytes == 0)) {
            return self;
        }
        let about = "Point at a dot for its time and algorithm.";
        self.section("Bandwidth by size", about, &charts::bandwidths(curves, limit_gb_s)).section(
            "Time by size",
            "Both axes are logarithmic.",
            &charts::times(curves),
        )
    }

    /// Adds a table.
    #[must_use]
    pub fn table(self, table: &Table) -> Self {
        self.add(&table.html())
    }

    /// Adds the busiest links during something.
    #[must_use]
    pub fn links(self, during: &str, links: &[BusyLink]) -> Self {
        let about = format!("The share of {during} that each needs at its full rate.");
        if links.is_empty() { self } else { self.section("Busiest links", &about, &Table::of_links(links).html()) }
    }

    /// Adds the layouts, and those that were dropped.
    #[must_use]
    pub fn sweep(self, sweep: &Sweep) -> Self {
        let name = |at: usize, groups: &Parallelism| {
            let sizes = [("tp", Axis::Tensor), ("pp", Axis::Pipeline), ("cp", Axis::Context), ("ep", Axis::Expert)];
            let used = sizes.into_iter().filter(|&(_, axis)| groups.size(axis) > 1);
            let used: String = used.map(|(flag, axis)| format!("{flag} {}, ", groups.size(axis))).collect();
            format!("{}. {used}dp {}", at + 1, groups.replicas())
        };
        let first = sweep.layouts.iter().take(16).enumerate();
        let rows: Vec<_> = first.map(|(at, layout)| (name(at, &layout.parallelism), &layout.breakdown)).collect();
        let body =
            format!("{}<div class=ranked>{}</div>\n", charts::bars(&rows), Table::of_layouts(&sweep.layouts).html());
        let about = "The fastest first. Tensor, pipeline, context, data and expert sizes are tp, pp, cp, dp and ep.";
        let page = self.section("Layouts", about, &body);
        if sweep.dropped.is_empty() {
            return page;
        }
        let about = "Each set of sizes was tried with every micro batch, interleaving, recomputation and sharding.";
        page.section("Layouts that were dropped", about, &Table::of_dropped(&sweep.dropped, 12).html())
    }

    /// The file's text.
    pub fn finish(self) -> String {
        self.0 + "</html>\n"
    }
}

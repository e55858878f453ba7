//! One HTML file, with no script and nothing to fetch.

use std::collections::BTreeSet;

use super::{Table, charts, escaped};
use crate::workload::{Step, Sweep, Workload};
use crate::{Axis, BusyLink, Prediction, Result, Simulator};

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
        let mut curves = Vec::new();
        for call in step.calls.iter().filter(|call| seen.insert((call.group, call.collective))).take(8) {
            let stage = if call.group == Axis::Pipeline { 0 } else { step.busiest_stage as u32 };
            let team = simulator.team(workload.groups(stage, call.group, false))?;
            let points = (16..=32).map(|power| team.predict(call.collective, 1 << power)).collect::<Result<_>>()?;
            curves.push(Self { name: format!("{} {}", call.group, call.collective), points });
        }
        Ok(curves)
    }
}

/// A report in the making.
pub struct Page(String);

impl Page {
    /// Starts with a title, and lines that say what was simulated.
    pub fn new(title: &str, lines: &[String]) -> Self {
        let title = escaped(title);
        let style = include_str!("page.css");
        let lines: String = lines.iter().map(|line| format!("<p>{}</p>\n", escaped(line))).collect();
        Self(format!(
            "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n<meta name=viewport content='width=device-width'>\n\
             <link rel=icon href='data:,'>\n<title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n{lines}"
        ))
    }

    fn section(mut self, heading: &str, about: &str, body: &str) -> Self {
        self.0 += &format!("<h2>{heading}</h2>\n<p>{}</p>\n{body}", escaped(about));
        self
    }

    /// Adds the step's breakdown, its pipeline and its calls.
    #[must_use]
    pub fn step(mut self, step: &Step) -> Self {
        let stages = step.stages.iter().enumerate().step_by(step.stages.len().div_ceil(64));
        let bars = charts::bars(&stages.map(|(at, stage)| (format!("stage {at}"), stage)).collect::<Vec<_>>());
        let about = format!(
            "Calls count only as far as computation does not hide them. The table is of stage {}.",
            step.busiest_stage
        );
        self = self.section("Where the step's time goes", &about, &(bars + &Table::of_breakdown(step).html()));
        if step.stages.len() > 1 {
            let about = format!(
                "{} microbatches. Gaps are the bubble, and what comes before and after them.",
                step.microbatches
            );
            self = self.section("The pipeline", &about, &charts::timeline(step));
        }
        if step.calls.is_empty() {
            return self;
        }
        self.section(
            "Calls",
            "Calls that overlap share links, and take longer than alone.",
            &Table::of_calls(step).html(),
        )
    }

    /// Adds bandwidth curves, and the table of a lone one.
    #[must_use]
    pub fn curves(self, curves: &[Curve]) -> Self {
        let table = match curves {
            [] => return self,
            [only] => Table::of_predictions(&only.points).html(),
            _ => String::new(),
        };
        self.section("Bandwidth", "Point at a dot for its time and algorithm.", &(charts::curves(curves) + &table))
    }

    /// Adds the busiest links during something.
    #[must_use]
    pub fn links(self, during: &str, links: &[BusyLink]) -> Self {
        let about = format!("The share of {during} that each needs at its full rate.");
        if links.is_empty() { self } else { self.section("Busiest links", &about, &Table::of_links(links).html()) }
    }

    /// Adds the layouts.
    #[must_use]
    pub fn sweep(self, sweep: &Sweep) -> Self {
        let name = |groups: &crate::Parallelism| {
            [Axis::Tensor, Axis::Pipeline, Axis::Data, Axis::Expert].map(|it| groups.size(it).to_string()).join(" / ")
        };
        let rows: Vec<_> = sweep.layouts.iter().take(16).map(|it| (name(&it.parallelism), &it.breakdown)).collect();
        let body = charts::bars(&rows) + &Table::of_sweep(sweep).html();
        self.section("Layouts", "The fastest first, as tensor / pipeline / data / expert.", &body)
    }

    /// The file's text.
    pub fn finish(self) -> String {
        self.0 + "</html>\n"
    }
}

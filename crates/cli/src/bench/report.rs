//! The results, as a table in the layout of nccl-tests or as JSON.

use serde_json::{Value, json};
use tutti_plan::Collective;

use super::case::Case;
use super::gpu::Times;
use super::measure::{Figures, Row};
use super::{Arguments, Processor};
use crate::{Result, output};

const HEADINGS: [&str; 3] = [
    "#                                                        out-of-place                         in-place",
    "#       size        count    type      redop  root       time   algbw   busbw #wrong       time   algbw   busbw #wrong",
    "#        (B)   (elements)                                (us)  (GB/s)  (GB/s)              (us)  (GB/s)  (GB/s)",
];

/// What a GPU adds: the time out of place with a wait after each call, and the baselines.
const GPU_HEADINGS: [&str; 3] = [
    "      call         device copy        empty kernel",
    "    synced    queued    synced    queued    synced",
    "      (us)      (us)      (us)      (us)      (us)",
];

pub struct Report<'a> {
    arguments: &'a Arguments,
    ranks: usize,
    results: Vec<Value>,
    bus_bandwidths: Vec<f64>,
}

/// Algorithm and bus bandwidth in GB/s.
fn bandwidths(case: &Case, figures: Figures) -> (f64, f64) {
    let algorithm = case.bytes() as f64 / figures.time_us / 1e3;
    (algorithm, algorithm * case.bus_factor())
}

impl<'a> Report<'a> {
    pub fn new(arguments: &'a Arguments, ranks: usize) -> Self {
        Self { arguments, ranks, results: Vec::new(), bus_bandwidths: Vec::new() }
    }

    /// Returns whether anybody still reads the output.
    pub fn add(&mut self, row: &Row) -> Result<bool> {
        let first = self.bus_bandwidths.is_empty();
        let both = [Some(row.apart), row.in_place];
        self.bus_bandwidths.extend(both.into_iter().flatten().map(|figures| bandwidths(&row.case, figures).1));
        if self.arguments.json {
            self.results.push(to_json(row));
            return Ok(true);
        }
        output::print(&if first { self.heading() + &to_line(row) } else { to_line(row) })
    }

    pub fn finish(self, wrong: u64) -> Result<()> {
        let checked = self.arguments.check > 0 && self.arguments.pattern.has_data();
        let average = self.bus_bandwidths.iter().sum::<f64>() / self.bus_bandwidths.len() as f64;
        if self.arguments.json {
            return output::print_json(&json!({
                "collective": self.arguments.pattern.name(),
                "ranks": self.ranks,
                "device": if self.arguments.is_cuda() { "cuda" } else { "cpu" },
                "threads": self.arguments.threads,
                "library_buffers": self.arguments.library_buffers,
                "results": self.results,
                "wrong": checked.then_some(wrong),
            }));
        }
        let verdict = match wrong {
            _ if !checked => "not checked".into(),
            0 => "0 OK".into(),
            _ => format!("{wrong} FAILED"),
        };
        output::print(&format!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {average:.3}\n")).map(drop)
    }

    fn heading(&self) -> String {
        let name = self.arguments.pattern.name();
        let ranks = self.ranks;
        let plural = if ranks == 1 { "" } else { "s" };
        let threads = if self.arguments.threads { " in one process" } else { "" };
        let (memory, extra) = match self.arguments.device {
            Processor::Cuda => ("GPU memory", GPU_HEADINGS),
            Processor::Cpu if self.arguments.library_buffers => ("the library's allocator", [""; 3]),
            Processor::Cpu => ("the heap", [""; 3]),
        };
        let line = |at: usize| format!("{:118}{}{}", HEADINGS[at], extra[at], ["", "  algorithm", ""][at]);
        let headings = [0, 1, 2].map(|at| line(at).trim_end().to_owned()).join("\n");
        format!("# {name} on {ranks} rank{plural}{threads}, with buffers from {memory}\n#\n{headings}\n")
    }
}

fn operation(case: &Case) -> Option<&'static str> {
    case.pattern.is(Collective::reduces).then_some(case.operation.name())
}

fn root(case: &Case) -> Option<usize> {
    case.pattern.is(Collective::has_root).then_some(case.root)
}

fn to_line(row: &Row) -> String {
    let case = &row.case;
    let data_type = if case.pattern.has_data() { case.data_type.name() } else { "none" };
    let operation = operation(case).unwrap_or("none");
    let root = root(case).map_or(-1, |root| root as i64);
    let mut line = format!("{:12} {:12} {data_type:>7} {operation:>10} {root:5}", case.bytes(), case.count);
    for figures in [Some(row.apart), row.in_place] {
        let cells = figures.map(|figures| {
            let (algorithm, bus) = bandwidths(case, figures);
            let [time, algorithm, bus] = [figures.time_us, algorithm, bus].map(|number| Some(format!("{number:.2}")));
            [time, algorithm, bus, figures.wrong.map(|wrong| wrong.to_string())]
        });
        for (cell, width) in cells.unwrap_or_default().iter().zip([10, 7, 7, 6]) {
            line += &format!(" {:>width$}", cell.as_deref().unwrap_or("N/A"));
        }
    }
    let baselines = row.baselines.iter().flat_map(|it| [it.copy, it.empty_kernel]);
    for time in row.apart.synchronized_us.into_iter().chain(baselines.flat_map(|it| [it.queued_us, it.synchronized_us]))
    {
        line += &format!(" {time:9.2}");
    }
    format!("{line}  {}\n", row.algorithm.as_deref().unwrap_or("none"))
}

fn to_json(row: &Row) -> Value {
    let case = &row.case;
    let figures = |figures: Figures| {
        let (algbw, busbw) = bandwidths(case, figures);
        let Figures { time_us, synchronized_us, wrong } = figures;
        json!({
            "time_us": time_us,
            "synchronized_us": synchronized_us,
            "algbw_gb_s": algbw,
            "busbw_gb_s": busbw,
            "wrong": wrong,
        })
    };
    let times = |times: Times| json!({ "time_us": times.queued_us, "synchronized_us": times.synchronized_us });
    let mut result = figures(row.apart);
    result["bytes"] = json!(case.bytes());
    result["count"] = json!(case.count);
    result["type"] = json!(case.pattern.has_data().then_some(case.data_type.name()));
    result["operation"] = json!(operation(case));
    result["root"] = json!(root(case));
    result["algorithm"] = json!(row.algorithm);
    result["iterations"] = json!(row.iterations);
    result["in_place"] = json!(row.in_place.map(figures));
    result["device_copy"] = json!(row.baselines.map(|it| times(it.copy)));
    result["empty_kernel"] = json!(row.baselines.map(|it| times(it.empty_kernel)));
    result
}

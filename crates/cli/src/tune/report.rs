//! Prints what the tuner has found, and has it stored.

use std::path::PathBuf;

use serde_json::{Value, json};
use tutti_plan::{AlgorithmSpec, Collective};
use tutti_runtime::{Settings, machine_kind};
use tutti_settings::{Key, Rule, Table, short_size};
use tutti_sys::text::{plain, table};
use tutti_tune::{Finding, Race, Row, Store};

use super::Arguments;
use crate::{Result, output};

/// One line on a finding.
pub fn progress(finding: &Finding) -> String {
    let outcome = match (finding.tuned.timed_to, finding.untuned_from()) {
        (None, _) => "not tuned, for lack of --seconds".into(),
        (_, Some(size)) => format!("not tuned from {}, for lack of --seconds", short_size(size)),
        _ if finding.tuned.gain == 1.0 => "nothing beats the cost model's choice".into(),
        _ => format!("up to {:.2} times as fast as the cost model's choice", finding.tuned.gain),
    };
    format!("{} on {}: {outcome} ({:.2} s)", finding.key.calls(), finding.key, finding.seconds)
}

/// Writes the table if there is a store, and prints the new rules and any comparison.
pub fn conclude(arguments: &Arguments, findings: &[Finding], store: Option<Store>, seconds: f64) -> Result<()> {
    if findings.iter().all(|finding| finding.tuned.choices.is_empty()) {
        return Err(format!("nothing could be timed in --seconds {}, so nothing was written", arguments.seconds).into());
    }
    let [least, most] = [arguments.minbytes, arguments.maxbytes].map(|bytes| bytes.map(|bytes| bytes as u64));
    let enter = |table: &mut Table| findings.iter().for_each(|finding| finding.enter(table, least, most));
    let mut fresh = Table::new(PathBuf::new(), &machine_kind(&Settings::load()?));
    enter(&mut fresh);
    // The rules are printed even if they cannot be written, so that the measurements are not lost.
    let stored = store.as_ref().map(|store| store.update(enter)).transpose();
    let written = store.as_ref().filter(|_| stored.is_ok());
    let summary = arguments.compare.then(|| Summary::of(findings));
    if arguments.json {
        output::print_json(&json!({
            "table": written.map(|store| store.path().to_string_lossy()),
            "machine": fresh.machine,
            "seconds": seconds,
            "rules": fresh.rules().iter().map(rule_json).collect::<Vec<_>>(),
            "tuned": findings.iter().map(finding_json).collect::<Vec<_>>(),
            "comparison": summary.map(|summary| summary.to_json()),
        }))?;
    } else {
        let races = String::from_iter(findings.iter().map(races_text));
        let comparison = summary.map_or(String::new(), |it| comparison_text(findings, &it));
        output::print(&format!("{fresh}{races}{comparison}"))?;
    }
    if let Some(store) = written {
        let path = store.path().display();
        let hint = if store.is_found { String::new() } else { "; name it in TUTTI_TABLE for a job to use it".into() };
        output::tell(format_args!("wrote {} rules to {path} after {seconds:.1} s{hint}", fresh.rules().len()));
    }
    stored.map(drop)
}

/// How the schedule files did, as comments.
fn races_text(finding: &Finding) -> String {
    if finding.tuned.races.is_empty() {
        return String::new();
    }
    let cells = |Race { bytes, file, rival }: &Race| {
        let [file_time, rival_time] = [file.1, rival.1].map(|time| format!("{:.2}", time / 1e3));
        [short_size(*bytes), plain(&file.0.to_string()), file_time, rival.0.to_string(), rival_time]
    };
    let rows = table(&["size", "<file", "us", "<fastest built in", "us"], finding.tuned.races.iter().map(cells));
    let comments = String::from_iter(rows.lines().map(|row| format!("# {row}\n")));
    format!("\n# {} on {}\n{comments}", finding.key.calls(), finding.key)
}

fn race_json(Race { bytes, file, rival }: &Race) -> Value {
    let [file, rival] =
        [file, rival].map(|(strategy, time)| json!({ "algorithm": strategy.to_string(), "time_us": time / 1e3 }));
    json!({ "bytes": bytes, "file": file, "built_in": rival })
}

/// Comparisons taken together.
struct Summary {
    /// The geometric means of [`Row::ratios`].
    means: [f64; 3],
    worst: [f64; 3],
    /// Of the tuner and of the exhaustive search.
    seconds: [f64; 2],
    combinations: usize,
}

impl Summary {
    fn of(findings: &[Finding]) -> Self {
        let comparisons = || findings.iter().filter_map(|finding| finding.comparison.as_ref());
        let ratios: Vec<_> = comparisons().flat_map(|it| &it.rows).map(Row::ratios).collect();
        let column = |at: usize| ratios.iter().map(move |ratios| ratios[at]);
        Self {
            means: [0, 1, 2].map(|at| (column(at).map(f64::ln).sum::<f64>() / ratios.len() as f64).exp()),
            worst: [0, 1, 2].map(|at| column(at).fold(1.0, f64::max)),
            seconds: [findings.iter().map(|it| it.seconds).sum(), comparisons().map(|it| it.seconds).sum()],
            combinations: comparisons().map(|it| it.combinations).sum(),
        }
    }

    fn to_json(&self) -> Value {
        let side = |at: usize| json!({ "mean": self.means[at], "worst": self.worst[at] });
        json!({
            "default": side(0),
            "tuned": side(1),
            "searched": side(2),
            "tuner_seconds": self.seconds[0],
            "search_seconds": self.seconds[1],
            "combinations": self.combinations,
        })
    }
}

/// Comments, so that all the output is still a table.
fn comparison_text(findings: &[Finding], all: &Summary) -> String {
    let mut text =
        String::from("\n# Time over that of the fastest of the three: the geometric mean (and the worst).\n");
    let line = |name: &str, [a, b, c, d, e]: [&str; 5]| format!("# {name:16}{a:>14}{b:>14}{c:>14}{d:>10}{e:>10}\n");
    let figures = |name: &str, it: &Summary| {
        let [a, b, c] = [0, 1, 2].map(|at| format!("{:.3} ({:.2})", it.means[at], it.worst[at]));
        let [d, e] = it.seconds.map(|seconds| format!("{seconds:.2} s"));
        line(name, [&a, &b, &c, &d, &e])
    };
    let ranks = |it: &Finding| Key { collective: Collective::Barrier, is_reproducible: false, ..it.key.clone() };
    for point in findings.chunk_by(|a, b| ranks(a) == ranks(b)) {
        text += &format!("#\n# {}\n", point[0].key);
        text += &line("", ["default", "tuned", "searched", "tuner", "search"]);
        point.chunks(1).for_each(|one| text += &figures(one[0].key.collective.name(), &Summary::of(one)));
    }
    text + "#\n" + &figures("all", all)
}

fn key_json(key: &Key) -> Value {
    json!({
        "collective": key.collective.name(),
        "reproducible": key.is_reproducible,
        "hosts": key.hosts,
        "ranks_per_host": key.ranks_per_host,
        "cpus": key.cpus,
        "links": key.links.as_ref().map(ToString::to_string),
    })
}

fn rule_json(rule: &Rule) -> Value {
    let mut all = key_json(&rule.key);
    all["from"] = json!(rule.from);
    all["segment"] = json!(rule.segment);
    all["algorithm"] = json!(rule.algorithm_spec.as_ref().map(AlgorithmSpec::to_string));
    all
}

fn finding_json(finding: &Finding) -> Value {
    let row = |Row { bytes, entries }: &Row| {
        let [default, tuned, searched] = entries.each_ref().map(|(choice, time)| {
            json!({ "algorithm": choice.strategy.to_string(), "segment": choice.segment, "time_us": time / 1e3 })
        });
        json!({ "bytes": bytes, "default": default, "tuned": tuned, "searched": searched })
    };
    let mut all = key_json(&finding.key);
    all["seconds"] = json!(finding.seconds);
    all["gain"] = json!(finding.tuned.gain);
    all["timed_to"] = json!(finding.tuned.timed_to);
    all["untuned_from"] = json!(finding.untuned_from());
    all["races"] = finding.tuned.races.iter().map(race_json).collect();
    if let Some(comparison) = &finding.comparison {
        all["comparison"] = Summary::of(std::slice::from_ref(finding)).to_json();
        all["comparison"]["sizes"] = comparison.rows.iter().map(row).collect();
    }
    all
}

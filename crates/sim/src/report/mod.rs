//! Results for people and for other programs: tables, one HTML page, Perfetto traces, and lists of flows.

mod charts;
mod curve;
mod export;
mod page;
mod summary;
mod tables;

pub use curve::Curve;
pub use export::{flows_csv, flows_json, flows_trace, step_trace};
pub use page::Page;
pub use summary::{Summary, rival_notes, step_notes};
pub use tables::Table;

use crate::Axis;

/// A time to three digits or more, in a unit that suits it.
pub fn time(us: f64) -> String {
    let (value, unit) = [(1e6, "s"), (1e3, "ms")]
        .into_iter()
        .find(|&(scale, _)| us >= scale)
        .map_or((us, "µs"), |(scale, unit)| (us / scale, unit));
    format!("{value:.*} {unit}", if value < 10.0 { 2 } else { 1 })
}

/// A size in the binary unit that suits it.
pub fn size(bytes: f64) -> String {
    let power = (0..6).rfind(|&power| bytes >= 1024_f64.powi(power)).unwrap_or(0);
    let value = (bytes / 1024_f64.powi(power) * 10.0).round() / 10.0;
    format!("{value} {}", ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power as usize])
}

/// A number with commas between its thousands, and with three digits or more.
fn amount(value: f64) -> String {
    if value < 100.0 {
        return format!("{value:.*}", (2.0 - value.max(1e-6).log10().floor()) as usize);
    }
    let digits = format!("{value:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// A kind of group in words.
fn group(axis: Axis) -> &'static str {
    match axis {
        Axis::ExpertData => "experts' data",
        Axis::ExpertTensor => "experts' tensor",
        _ => axis.name(),
    }
}

fn percent(share: f64) -> String {
    format!("{:.1} %", 100.0 * share)
}

/// Text that stays text in HTML, in an element or an attribute.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

//! Prints a table in columns.

use std::fmt;

use super::read::COLUMNS;
use super::{Rule, Table, VERSION_WITH_FILES};
use crate::short_size;

const PREFACE: &str = "\
# A tuning table of Tutti. You may edit it; `tutti tune` keeps the rules that it does not measure again, but no comments.
# A rule holds from its size up to that of the next for the same collective and ranks.";

fn cells(Rule { key, from, algorithm_spec, segment, .. }: &Rule) -> [String; COLUMNS.len()] {
    let quoted = |text: Option<String>, open: &str| toml::Value::from(text.as_deref().unwrap_or(open)).to_string();
    [
        format!("\"{}\"", key.calls()),
        key.hosts.to_string(),
        key.ranks_per_host.to_string(),
        key.cpus.map_or("\"any\"".into(), |cpus| cpus.to_string()),
        quoted(key.links.as_ref().map(ToString::to_string), "any"),
        format!("\"{}\"", short_size(*from)),
        quoted(segment.map(|bytes| short_size(bytes as u64)), "auto"),
        quoted(algorithm_spec.as_ref().map(ToString::to_string), "auto"),
    ]
}

/// The text of the file. It ends with the bracket that closes the rules, so no part of it is a table.
impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let machine = toml::Value::from(self.machine.as_deref().unwrap_or("any"));
        // Earlier releases can read a table that names no file.
        let version = if self.rules.iter().any(|rule| rule.file().is_some()) { VERSION_WITH_FILES } else { 1 };
        writeln!(out, "{PREFACE}\nversion = {version}\nmachine = {machine}\nrules = [")?;
        let heading = COLUMNS.map(String::from);
        let rows = Vec::from_iter(self.rules.iter().map(cells));
        let widths: [usize; COLUMNS.len()] = std::array::from_fn(|column| {
            rows.iter().chain([&heading]).map(|row| row[column].len() + 2).fold(0, usize::max)
        });
        let line = |[cells @ .., last]: &[String; COLUMNS.len()], comma: &str| {
            let padded = cells.iter().zip(widths).map(|(cell, width)| format!("{:width$}", format!("{cell}{comma}")));
            padded.collect::<String>() + last
        };
        writeln!(out, " # {}", line(&heading, ""))?;
        rows.iter().try_for_each(|row| writeln!(out, "  [{}],", line(row, ",")))?;
        writeln!(out, "]")
    }
}

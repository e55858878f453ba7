//! CSV files as people and spreadsheets save them.

use std::path::Path;
use std::rc::Rc;
use std::str::FromStr;

use crate::error::{ensure, error};
use crate::text::{self, quoted};
use crate::{Error, Result};

/// The header is looked for in so many rows, below any titles.
const MOST_TITLES: usize = 50;
const DELIMITERS: [u8; 4] = *b",;\t|";

/// A row, whose cells are found by the header's names.
pub(super) struct Row {
    pub line: usize,
    names: Rc<[String]>,
    cells: csv::StringRecord,
}

/// A name without its case, spaces and signs, so that `Time (us)` is `time_us`.
fn key(name: &str) -> String {
    name.replace(['µ', 'μ'], "u").chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_lowercase()
}

/// Whether a row that may be the header has a column.
pub(super) fn has_column(path: &Path, name: &str) -> Result<bool> {
    let (_, text) = text::read(path)?;
    let lines = text.split(['\r', '\n']).filter(|line| !line.is_empty()).take(MOST_TITLES);
    Ok(lines.flat_map(|line| line.split(DELIMITERS.map(char::from))).any(|cell| key(cell) == key(name)))
}

/// A file's name and its rows. Its header has all the `needed` columns.
pub(super) fn read(path: &Path, needed: &[&str]) -> Result<(String, Vec<Row>)> {
    let (file, text) = text::read(path)?;
    // The reader counts lines by their line feeds.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut fewest_missing = needed.to_vec();
    for delimiter in DELIMITERS {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
        // Text in memory, in rows of any length, cannot fail to be read.
        let mut records = builder.from_reader(text.as_bytes()).into_records().flatten();
        let is_header = |names: &Rc<[String]>| {
            let missing: Vec<_> = needed.iter().copied().filter(|name| !names.contains(&key(name))).collect();
            let is_whole = missing.is_empty();
            if missing.len() < fewest_missing.len() {
                fewest_missing = missing;
            }
            is_whole
        };
        let header = records.by_ref().take(MOST_TITLES).map(|cells| cells.iter().map(key).collect()).find(is_header);
        let Some(names) = header else { continue };
        if let Some(name) =
            (0..names.len()).take(1000).find(|&at| !names[at].is_empty() && names[..at].contains(&names[at]))
        {
            return Err(error!("{file}: the header has the column {} twice", quoted(&names[name])));
        }
        let mut rows = Vec::new();
        for cells in records.filter(|cells| cells.iter().any(|cell| !cell.is_empty()) && !cells[0].starts_with('#')) {
            let line = cells.position().map_or(1, |at| at.line() as usize);
            ensure!(
                cells.iter().skip(names.len()).all(str::is_empty),
                "{file}:{line}: the row has {} cells, but the header has {}",
                cells.len(),
                names.len()
            );
            rows.push(Row { line, names: names.clone(), cells });
        }
        return Ok((file, rows));
    }
    Err(error!("{file}: no header has the columns {}; it needs {}", fewest_missing.join(", "), needed.join(", ")))
}

/// A number with a decimal point or a decimal comma, and with or without marks between its thousands.
fn number(name: &str, cell: &str, is_whole: bool) -> Result<f64> {
    let bare: String = cell.chars().filter(|&letter| !letter.is_whitespace() && letter != '\'').collect();
    let is_grouped = |digits: &str, mark: char| {
        let mut groups = digits.split(mark);
        groups.next().is_some_and(|first| (1..=3).contains(&first.len()) && first != "0")
            && groups.all(|it| it.len() == 3)
    };
    let plain = match (bare.rfind('.'), bare.rfind(',')) {
        (Some(point), Some(comma)) if point < comma && is_grouped(&bare[..comma], '.') => {
            bare.replace('.', "").replace(',', ".")
        }
        (Some(point), Some(_)) if is_grouped(&bare[..point], ',') => bare.replace(',', ""),
        (None, Some(_)) if is_grouped(&bare, ',') => {
            let is_clear = is_whole || bare.matches(',').count() > 1;
            ensure!(
                is_clear,
                "in {name}, the comma of {} may mark decimals or thousands; write a point or nothing",
                quoted(cell)
            );
            bare.replace(',', "")
        }
        (None, Some(_)) => bare.replace(',', "."),
        (Some(_), None)
            if is_grouped(&bare, '.') && (bare.matches('.').count() > 1 || (is_whole && !bare.ends_with(".000"))) =>
        {
            bare.replace('.', "")
        }
        _ => bare,
    };
    let value = plain.parse::<f64>().ok().filter(|it| (0.0..1e18).contains(it) && (!is_whole || it.fract() == 0.0));
    value.ok_or_else(|| {
        error!("{name} must be a {}number from 0, not {}", if is_whole { "whole " } else { "" }, quoted(cell))
    })
}

impl Row {
    /// A cell, unless it is empty or there is no such column.
    pub fn text(&self, name: &str) -> Option<&str> {
        let wanted = key(name);
        self.cells.get(self.names.iter().position(|own| *own == wanted)?).filter(|cell| !cell.is_empty())
    }

    pub fn named<T: FromStr<Err = Error>>(&self, name: &str) -> Result<Option<T>> {
        self.text(name).map(str::parse).transpose()
    }

    pub fn real(&self, name: &str) -> Result<Option<f64>> {
        self.text(name).map(|cell| number(name, cell, false)).transpose()
    }

    pub fn whole<T: TryFrom<u64>>(&self, name: &str) -> Result<Option<T>> {
        let narrow = |value: f64| T::try_from(value as u64).map_err(|_| error!("{name} is too large"));
        self.text(name).map(|cell| narrow(number(name, cell, true)?)).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        let flag = |cell: &str| match cell.to_ascii_lowercase().as_str() {
            "1" | "1.0" | "true" | "yes" => Ok(true),
            "0" | "0.0" | "false" | "no" => Ok(false),
            _ => Err(error!("{name} must be 1 or 0, not {}", quoted(cell))),
        };
        self.text(name).map(flag).transpose()
    }

    /// A cell that must not be empty, as one of the other methods reads it.
    pub fn needed<T>(&self, name: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, name)?.ok_or_else(|| error!("the row has no {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::number;

    #[test]
    fn numbers_are_read_in_any_convention_unless_two_differ() {
        for cell in ["1048576", "1048576.0", "1,048,576", "1.048.576", "1 048 576", "1.048576E+06", "1048576,0"] {
            assert_eq!(number("bytes", cell, true), Ok(1_048_576.0), "{cell}");
        }
        for cell in ["1074.3", "1074,3", "1,074.3", "1.074,3"] {
            assert_eq!(number("time", cell, false), Ok(1074.3), "{cell}");
        }
        assert!(number("time", "1,074", false).unwrap_err().0.contains("decimals or thousands"));
        assert!(["1.5", "1,2,3", "-1", "x"].iter().all(|cell| number("bytes", cell, true).is_err()));
    }
}

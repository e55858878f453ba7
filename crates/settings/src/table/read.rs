//! Reads a table, and names the line of whatever is wrong with it.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use tutti_plan::{Algorithm, AlgorithmSpec, Collective, Shape, Task};

use super::links::is_in_name;
use super::{Key, Links, Rule, Table, VERSION, VERSION_WITH_FILES};
use crate::algorithms::named;
use crate::error::did_you_mean;
use crate::file::scalar;
use crate::schedule_files::PREFIX;
use crate::segments::{LARGEST, has_segments};
use crate::syntax::{Number, Refusal, Syntax, canonical, pick};
use crate::{ScheduleFiles, SettingsError, Transports, size};

pub(super) const COLUMNS: [&str; 8] =
    ["collective", "hosts", "ranks per host", "CPUs", "links", "from", "segment", "algorithm"];
const KEYS: [&str; 3] = ["version", "machine", "rules"];

fn refusal(path: &Path, line: usize, why: &str) -> SettingsError {
    SettingsError(format!("tuning table {}, line {line}: {why}", path.display()))
}

impl Table {
    /// The text of the file at `path`, or nothing if there is none.
    pub fn source(path: &Path) -> Result<Option<String>, SettingsError> {
        match tutti_sys::text::read(path, Self::MAX_BYTES as u64) {
            Ok(text) => Ok(Some(text)),
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            Err(cause) => Err(SettingsError(format!("cannot read the tuning table {}: {cause}", path.display()))),
        }
    }

    /// Reads `source`, which is the text of the file at `path`, and the schedule files that it names.
    pub fn parse(path: &Path, source: &str) -> Result<Self, SettingsError> {
        Self::parse_with(path, source, &mut ScheduleFiles::default())
    }

    /// The same, with the schedule files loaded through `files`.
    pub fn parse_with(path: &Path, source: &str, files: &mut ScheduleFiles) -> Result<Self, SettingsError> {
        let ends: Vec<_> = source.match_indices('\n').map(|(at, _)| at).collect();
        let line = |offset: usize| 1 + ends.partition_point(|&end| end < offset);
        let last = source.trim_end().len();
        let refuse = |offset: usize, why: &str| refusal(path, line(offset.min(last)), why);

        let document = DeTable::parse(source).map_err(|error| {
            let at = error.span().unwrap_or_default();
            let is_end = |rest: &str| rest.lines().all(|line| line.trim().is_empty() || line.trim().starts_with('#'));
            let is_open = source.matches('[').count() > source.matches(']').count() || !source[..last].ends_with(']');
            let is_cut = is_open && source.get(at.end..).is_none_or(is_end);
            let what = if is_cut { "the file seems to be cut short" } else { "not valid TOML" };
            refuse(if is_cut { last } else { at.start }, &format!("{what}: {}", error.message()))
        })?;
        let entries = || document.get_ref().iter().map(|(key, value)| (canonical(key.get_ref()), key.span(), value));
        let value = |name: &str| {
            let mut given = entries().filter(|(key, ..)| key == name);
            match (given.next(), given.next()) {
                (Some((.., value)), None) => Ok(value),
                (Some((_, one, _)), Some((_, other, _))) => {
                    Err(refuse(one.start.max(other.start), &format!("`{name}` is set twice")))
                }
                _ => Err(refuse(last, &format!("the file ends without `{name}`, so it is cut short or is no table"))),
            }
        };

        // The version goes first: a newer file may be wrong by today's rules anywhere else.
        let version = value("version")?;
        let text = scalar(version.get_ref()).unwrap_or_default();
        let Some(version) = text.trim().parse().ok().filter(|version| (1..=VERSION).contains(version)) else {
            let why = format!("it has version {text:?}, but this release reads only versions 1 to {VERSION}");
            return Err(refuse(version.span().start, &why));
        };
        if let Some((key, at, _)) = entries().find(|(key, ..)| !KEYS.contains(&key.as_str())) {
            return Err(refuse(at.start, &format!("a table has no key {key:?}{}", did_you_mean(&key, KEYS))));
        }
        let machine = value("machine")?;
        let rows = value("rules")?;
        let kind = scalar(machine.get_ref()).ok_or_else(|| refuse(machine.span().start, "`machine` must be text"))?;
        let rows = rows.get_ref().as_array().ok_or_else(|| refuse(rows.span().start, "`rules` must be a list"))?;

        let mut load = |name: &str| {
            if version < VERSION_WITH_FILES {
                return Err(format!("a table that names a schedule file needs `version = {VERSION_WITH_FILES}`"));
            }
            files.load_from(path.parent().unwrap_or(path), name).map_err(|error| error.to_string())
        };
        let mut rules = Vec::with_capacity(rows.len());
        let mut seen = HashMap::new();
        for row in rows.iter() {
            let at = row.span().start;
            let rule = rule(row, line(at), &mut load).map_err(|why| refuse(at, &why))?;
            if let Some(earlier) = seen.insert((rule.key.clone(), rule.from), rule.line) {
                return Err(refuse(at, &format!("line {earlier} already has a rule for these ranks and this size")));
            }
            rules.push(rule);
        }
        Ok(Self {
            path: path.into(),
            machine: (canonical(&kind) != "any").then(|| kind.trim().into()),
            machine_line: line(machine.span().start),
            rules,
        })
    }

    /// Refuses a table that was made for another kind of machine.
    pub fn check_machine(&self, actual: &str) -> Result<(), SettingsError> {
        let Some(other) = self.machine.as_ref().filter(|kind| canonical(kind) != canonical(actual)) else {
            return Ok(());
        };
        let why =
            format!("it is for the machine {other:?}, but this is {actual:?}; `machine = \"any\"` would allow that");
        Err(refusal(&self.path, self.machine_line, &why))
    }
}

/// `load` gives the algorithm of a schedule file.
fn rule(
    row: &Spanned<DeValue<'_>>,
    line: usize,
    load: impl FnOnce(&str) -> Result<Algorithm, String>,
) -> Result<Rule, String> {
    let cells = row.get_ref().as_array().and_then(|cells| cells.iter().map(|cell| scalar(cell.get_ref())).collect());
    let cells: [String; COLUMNS.len()] = cells
        .and_then(|cells: Vec<_>| cells.try_into().ok())
        .ok_or_else(|| format!("a rule is a list of {} strings or numbers: {}", COLUMNS.len(), COLUMNS.join(", ")))?;
    let cell = |column: usize| Cell { column: COLUMNS[column], text: &cells[column] };

    let (collective, is_reproducible) = cell(0).read(calls)?;
    let hosts = cell(1).read(count)?;
    let ranks_per_host = cell(2).read(count)?;
    let cpus = cell(3).unless("any", count)?;
    let links = cell(4).unless("any", |text| links(text, hosts))?;
    let algorithm_spec = match file_path(cell(7).text) {
        Some(path) => Some(file_spec(load(path)?, collective, hosts, ranks_per_host)?),
        None => cell(7).unless("auto", |text| algorithm_spec(text, collective))?,
    };
    Ok(Rule {
        key: Key {
            collective,
            is_reproducible,
            hosts,
            ranks_per_host,
            cpus: cpus.map(|cpus| cpus.min(ranks_per_host)),
            links,
        },
        from: cell(5).read(size)? as u64,
        segment: cell(6).unless("auto", |text| segment(text, collective))?,
        algorithm_spec,
        line,
    })
}

struct Cell<'a> {
    column: &'static str,
    text: &'a str,
}

impl Cell<'_> {
    fn read<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, String> {
        parse(self.text).map_err(|why| format!("`{}` cannot be {:?}: {why}", self.column, self.text))
    }

    /// Nothing if the cell holds the word `open`.
    fn unless<T>(&self, open: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
        (canonical(self.text) != open).then(|| self.read(parse)).transpose()
    }
}

fn one_of<T>(
    text: &str,
    what: &'static str,
    named: impl IntoIterator<Item = (&'static str, T), IntoIter: Clone>,
) -> Result<T, String> {
    pick(text, what, named).map_err(|refusal| {
        let hint = if let Refusal::Unknown { hint, .. } = refusal { hint } else { String::new() };
        format!("there is no {what} {:?}{hint}", text.trim())
    })
}

/// The collective, and whether `reproducible` stands before it.
fn calls(text: &str) -> Result<(Collective, bool), String> {
    let Some((mark, name)) = text.trim().split_once(char::is_whitespace) else { return Ok((collective(text)?, false)) };
    if canonical(mark) != "reproducible" {
        return Err("give one name, such as `reduce_scatter`, with nothing but `reproducible` before it".into());
    }
    match collective(name)? {
        collective if collective.reduces() => Ok((collective, true)),
        collective => Err(format!("{collective} reduces nothing, so its ordinary rules hold in that mode too")),
    }
}

fn collective(text: &str) -> Result<Collective, String> {
    match one_of(text, "collective", Collective::ALL.map(|each| (each.name(), each)))? {
        Collective::Alltoallv => Err("it always runs pairwise".into()),
        counted if counted.has_counts() => Err(format!("it follows the rules of {}", counted.uniform())),
        collective => Ok(collective),
    }
}

fn count(text: &str) -> Result<u32, String> {
    Number::<1>::parse(text).map_err(|_| "give a whole number from 1".into())
}

fn links(text: &str, hosts: u32) -> Result<Links, String> {
    let text = canonical(text);
    // A provider's name may have an `x` of its own, so it is taken off first.
    let (name, provider, rails) = match text.split_once(':') {
        Some((name, rest)) => {
            let rest = rest.trim_start();
            let (provider, rails) = rest.split_at(rest.find(|it| !is_in_name(it)).unwrap_or(rest.len()));
            (name, Some(provider), rails.trim())
        }
        None => {
            let (name, rails) = text.split_at(text.find('x').unwrap_or(text.len()));
            (name, None, rails)
        }
    };
    let transport = one_of(name, "transport", Transports::NAMES.map(|it| (it, it)))?;
    let rails = if rails.is_empty() { Some(1) } else { rails.strip_prefix('x').map(count).transpose()? };
    match (hosts, transport, provider.map(str::len), rails) {
        (1, "shm", None, Some(rails @ 1))
        | (2.., "tcp", None, Some(rails))
        | (2.., "ofi", None | Some(1..), Some(rails)) => {
            Ok(Links { transport, provider: provider.map(String::from), rails })
        }
        _ => Err("one host has `shm`, and several have `tcp` or `ofi`, as in `tcp x2` or `ofi:verbs x2`".into()),
    }
}

fn segment(text: &str, collective: Collective) -> Result<usize, String> {
    match size(text)? {
        _ if !has_segments(collective) => Err(format!("{collective} is never cut into segments")),
        bytes @ 1..=LARGEST => Ok(bytes),
        _ => Err("a segment has from 1 byte to 1 GiB".into()),
    }
}

/// The path in a cell such as `file:ring.txt`.
fn file_path(text: &str) -> Option<&str> {
    let (prefix, path) = text.trim_start().split_at_checked(PREFIX.len())?;
    prefix.eq_ignore_ascii_case(PREFIX).then_some(path.trim())
}

fn file_spec(
    file: Algorithm,
    collective: Collective,
    hosts: u32,
    ranks_per_host: u32,
) -> Result<AlgorithmSpec, String> {
    let own = file.proved().expect("a file is proved").task();
    // All hosts but one may have fewer ranks than the rule says.
    let ranks = own.ranks.clamp(ranks_per_host.saturating_add(hosts - 1), ranks_per_host.saturating_mul(hosts));
    match file.misfit(&Task { collective, ranks, ..own }) {
        Some(why) => Err(format!("{file} {why}")),
        None => AlgorithmSpec::flat(collective, file),
    }
}

fn algorithm_spec(text: &str, collective: Collective) -> Result<AlgorithmSpec, String> {
    let Some((shape, stages)) = text.split_once('(') else {
        let algorithm = one_of(text, "algorithm", named())?.ok_or("spell it `auto`")?;
        return AlgorithmSpec::flat(collective, algorithm.clone());
    };
    let shape = one_of(shape, "shape", [("leaders", Shape::Leaders), ("columns", Shape::Columns)])?;
    let stages = stages.trim_end().strip_suffix(')').ok_or("it lacks its `)`")?;
    let algorithm = |name| one_of(name, "algorithm", named()).map(Option::<&_>::cloned);
    let algorithms: Result<Vec<_>, _> = stages.split(',').map(algorithm).collect();
    AlgorithmSpec::layered(collective, shape, &algorithms?)
}

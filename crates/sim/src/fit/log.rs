//! What nccl-tests prints. A file may have several runs, other output between them, and a launcher's prefixes.

use std::collections::BTreeMap;

use crate::error::error;
use crate::text::{self, quoted};
use crate::{Operation, Result};

/// One run of one test.
#[derive(Default)]
pub(super) struct Run {
    /// The collective, where a line names the program.
    pub named: Option<Operation>,
    /// The host of each rank, and the name of the first GPU.
    hosts: BTreeMap<u32, String>,
    pub gpu: Option<String>,
    /// The line, the bytes and the out-of-place microseconds of each size.
    pub rows: Vec<(usize, u64, f64)>,
    /// Rows into which NCCL's own log was written.
    pub damaged: usize,
    /// Whether it reduces and whether it has a root.
    traits: Option<(bool, bool)>,
    /// Its highest algorithm bandwidth, and the bus bandwidth beside that.
    bandwidths: [f64; 2],
    has_ended: bool,
    /// Whether a count of wrong values follows the bandwidths, and whether one is above zero.
    counts_wrong: bool,
    has_failed: bool,
}

/// The collective of a word such as `./build/all_reduce_perf` or `all_gather_perf.2x8.log`.
pub(super) fn program(word: &str) -> Option<Operation> {
    let lower = word.to_ascii_lowercase().replace(['_', '-'], "");
    let (before, _) = lower.rsplit_once("perf")?;
    Operation::ALL.iter().copied().find(|it| before.ends_with(&it.name().replace('_', "")))
}

impl Run {
    /// How many hosts there are and how many ranks each has, if the run lists them.
    pub fn placement(&self) -> Result<Option<[u32; 2]>> {
        let mut counts = BTreeMap::<&str, u32>::new();
        self.hosts.values().for_each(|host| *counts.entry(host).or_default() += 1);
        let Some(&each) = counts.values().next() else { return Ok(None) };
        let is_whole = self.hosts.keys().last().is_some_and(|&last| last as usize + 1 == self.hosts.len());
        if !is_whole || counts.values().any(|&count| count != each) {
            return Err(error!("its list of ranks has gaps or unequal hosts; give --nodes and --gpus-per-node"));
        }
        Ok(Some([counts.len() as u32, each]))
    }

    /// The collective that the columns imply. Those of an allgather and an alltoall are the same.
    pub fn implied(&self) -> Option<Operation> {
        let [algorithm, bus] = self.bandwidths;
        match self.traits? {
            (true, true) => Some(Operation::Reduce),
            (true, false) if bus > 1.1 * algorithm => Some(Operation::Allreduce),
            (true, false) if bus < algorithm - 0.02 => Some(Operation::ReduceScatter),
            _ => None,
        }
    }

    /// The only number of ranks that gives the printed bus bandwidth, if there is just one.
    pub fn implied_ranks(&self, operation: Operation) -> Option<u32> {
        let [algorithm, bus] = self.bandwidths;
        // Both are rounded to two decimals.
        let fits = |&ranks: &u32| (algorithm * operation.bus_factor(ranks) - bus).abs() <= 0.016;
        let mut fitting = (2..=1024).filter(fits);
        fitting.next().filter(|_| fitting.next().is_none())
    }

    /// Takes `Rank 3 Group 0 Pid 12 on HOST device 3 [0x1b] NAME`.
    fn add_rank(&mut self, words: &[&str]) -> Option<()> {
        let after = |key: &str| words.iter().position(|word| *word == key).map(|at| &words[at + 1..]);
        let name = after("device")?.get(2..)?.join(" ");
        self.hosts.insert(after("Rank")?.first()?.parse().ok()?, (*after("on")?.first()?).into());
        self.gpu.get_or_insert(name);
        Some(())
    }

    /// Takes the words after a row's type. Releases differ in whether the operation and the root come before the time,
    /// so the time is the number that gives the bandwidth after it.
    fn add_row(&mut self, line: usize, bytes: u64, words: &[&str]) -> Option<()> {
        let numbers = |at: usize| words.get(at..at + 3)?.iter().map(|it| it.parse().ok()).collect::<Option<Vec<f64>>>();
        let agrees =
            |row: &[f64]| row[0] > 0.0 && (bytes as f64 / row[0] / 1e3 - row[1]).abs() <= 0.011 + 0.02 * row[1];
        let (at, row) = (0..3).find_map(|at| Some((at, numbers(at).filter(|row| agrees(row))?)))?;
        self.rows.push((line, bytes, row[0]));
        let is_wrong =
            |column: &usize| words.get(at + column).is_some_and(|it| it.parse::<u64>().is_ok_and(|it| it > 0));
        self.has_failed |= self.counts_wrong && !words.contains(&"NCCL") && [3, 7].iter().any(is_wrong);
        self.traits = (at == 2).then(|| (words[0] != "none", words[1] != "-1"));
        if row[1] > self.bandwidths[0] {
            self.bandwidths = [row[1], row[2]];
        }
        Some(())
    }
}

/// A line without the prefix that `srun --label` or `mpirun --tag-output` gives it.
fn unlabelled<'a>(words: &'a [&'a str]) -> Vec<&'a str> {
    let is_label = |label: &str| label.parse::<u32>().is_ok() || label.starts_with('[');
    match words[0].split_once(':').filter(|(label, _)| is_label(label)) {
        Some((_, rest)) => [rest].iter().filter(|rest| !rest.is_empty()).chain(&words[1..]).copied().collect(),
        None => words.into(),
    }
}

/// A row's size, if the line starts with a size, a count and a type.
fn row_bytes(words: &[&str]) -> Option<u64> {
    const TYPES: [&str; 8] = ["int", "uint", "half", "float", "double", "bfloat", "f8", "fp8"];
    let [bytes, count, kind, ..] = words else { return None };
    count.parse::<u64>().ok().filter(|_| TYPES.iter().any(|start| kind.starts_with(start)))?;
    bytes.parse().ok()
}

pub(super) fn parse(file: &str, text: &str) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    let mut run = Run::default();
    let failed =
        |line| error!("nccl-tests found wrong values in this run, so its times cannot be trusted").at(file, line);
    for (line, words) in text::lines(text) {
        let words = unlabelled(&words);
        if let Some(bytes) = row_bytes(&words) {
            if run.add_row(line, bytes, &words[3..]).is_none() && bytes > 0 {
                if !words.contains(&"NCCL") {
                    let row = quoted(&words.join(" "));
                    return Err(error!("in {row}, no time in microseconds agrees with the bandwidth").at(file, line));
                }
                run.damaged += 1;
            }
            if run.has_failed {
                return Err(failed(line));
            }
            continue;
        }
        if words.contains(&"bounds") && words.contains(&"FAILED") {
            return Err(failed(line));
        }
        let named = words.iter().find_map(|word| program(word));
        let is_end = words.iter().any(|word| word.starts_with("concluded"));
        let is_start = words.contains(&"nThread") || (named.is_some() && !is_end);
        if !run.rows.is_empty() && (is_start || (run.has_ended && words.contains(&"algbw"))) {
            runs.push(std::mem::take(&mut run));
        }
        run.named = named.filter(|_| !is_end || !run.rows.is_empty()).or(run.named);
        run.has_ended |= words.contains(&"Avg") && !run.rows.is_empty();
        run.counts_wrong |= words.contains(&"#wrong");
        run.add_rank(&words);
    }
    runs.extend(Some(run).filter(|run| !run.rows.is_empty()));
    if runs.is_empty() {
        return Err(error!("{file}: there is no row of nccl-tests' output, with a size, a count, a type and a time"));
    }
    Ok(runs)
}

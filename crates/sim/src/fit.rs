//! Fits the [`Constants`] to measured nccl-tests tables, and says how well such a fit carries to another cluster.
//!
//! The loss is the mean relative error over tables, plus that from 64 MiB, plus a pull of each constant's logarithm
//! towards its prior. A seeded random search lowers it, so the same tables give the same constants.

use std::path::Path;
use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::analytical::Profile;
use crate::constants::Owner;
use crate::error::{ensure, error};
use crate::pace::{Call, Pace};
use crate::{Blueprint, Constants, Gpu, Library, Options, Result, Simulator, text};

const SMALLEST: u64 = 1 << 10;
const LARGE: f64 = (64 << 20) as f64;
/// What it costs to be a factor of e from a prior, as a share of one table's time.
const PULL: f64 = 0.03;
const TRIALS: u32 = 80_000;

/// A row of `index.csv`.
#[derive(Deserialize)]
struct Run {
    name: String,
    cluster: Option<String>,
    scored: Option<u8>,
    collective: String,
    gpu: String,
    nodes: u32,
    gpus_per_node: u32,
    fabric: Option<String>,
    nics_per_node: Option<u32>,
    nic_gbit: Option<f64>,
    env: Option<String>,
}

#[derive(Deserialize)]
struct Row {
    bytes: u64,
    time_us: f64,
}

struct Table {
    name: String,
    cluster: String,
    owners: Vec<Owner>,
    rows: Vec<(Call, Rc<Profile>, f64)>,
}

/// Mean relative errors, in percent.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The table, or `mean`.
    pub name: String,
    /// From 1 KiB.
    #[serde(rename = "error_percent")]
    pub error: f64,
    /// From 64 MiB, if there are such sizes.
    #[serde(rename = "large_error_percent")]
    pub large_error: Option<f64>,
}

/// Measured tables.
pub struct Tables(Vec<Table>);

/// The rows of a CSV file, with their lines.
fn rows<T: DeserializeOwned>(path: &Path) -> Result<(String, Vec<(usize, T)>)> {
    let (file, text) = text::read(path)?;
    let delimiter = text.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).trim(csv::Trim::All).from_reader(text.as_bytes());
    let blame = |cause: csv::Error| error!("{cause}").at(&file, cause.position().map_or(1, |at| at.line() as usize));
    let names = csv::StringRecord::from_iter(reader.headers().map_err(blame)?.iter().map(str::to_ascii_lowercase));
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record.map_err(blame)?;
        if record.iter().any(|field| !field.is_empty()) {
            let line = record.position().map_or(1, |at| at.line() as usize);
            let found = record.len();
            ensure!(
                found == names.len(),
                "{file}:{line}: the row has {found} cells, but the header has {}",
                names.len()
            );
            rows.push((line, record.deserialize(Some(&names)).map_err(blame)?));
        }
    }
    Ok((file, rows))
}

impl Table {
    fn read(folder: &Path, run: Run) -> Result<Self> {
        let gpu: Gpu = run.gpu.parse()?;
        let mut blueprint = Blueprint { nodes: run.nodes, gpus_per_node: run.gpus_per_node, ..Blueprint::of(gpu) };
        let mut owners = vec![Owner::All, Owner::Gpu(gpu.twin())];
        if run.nodes > 1 {
            blueprint.network = run.fabric.map_or(Ok(blueprint.network), |name| name.parse())?;
            blueprint.nics_per_node = run.nics_per_node;
            blueprint.nic_gbit = run.nic_gbit.unwrap_or(blueprint.nic_gbit);
            owners.push(Owner::Fabric(blueprint.network));
        }
        let env = run.env.unwrap_or_default();
        let algorithm = env.split(';').find_map(|setting| setting.trim().strip_prefix("NCCL_ALGO=")).map(String::from);
        let cluster = blueprint.build()?;
        let operation = run.collective.parse()?;
        let simulator = Simulator::new(&cluster, Options { library: Library::Nccl, algorithm, ..Options::default() })?;
        let team = simulator.everyone();
        let (file, measured) = rows::<Row>(&folder.join(format!("{}.csv", run.name)))?;
        let mut rows = Vec::new();
        for (line, Row { bytes, time_us }) in measured.into_iter().filter(|(_, row)| row.bytes >= SMALLEST) {
            ensure!((1e-3..1e12).contains(&time_us), "{file}:{line}: {time_us} is not a time in microseconds");
            let (call, profile) = team.prepare(operation, bytes).map_err(|cause| cause.at(&file, line))?;
            rows.push((call, profile, time_us));
        }
        ensure!(!rows.is_empty(), "{file} has no size from {SMALLEST} bytes on");
        // A name such as `h100_site_2x8_ar` starts with its cluster's.
        let is_word = |word: &&str| !word.starts_with(|first: char| first.is_ascii_digit());
        let cluster =
            run.cluster.unwrap_or_else(|| run.name.split('_').take_while(is_word).collect::<Vec<_>>().join("_"));
        Ok(Self { name: run.name, cluster, owners, rows })
    }

    fn errors(&self, constants: &Constants) -> (f64, Option<f64>) {
        let mut all = 0.0;
        let mut large = 0.0;
        let mut count = 0.0;
        for (call, profile, measured_us) in &self.rows {
            let pace = Pace::new(constants, call);
            let error = ((profile.latency_us(&pace) + profile.transfer_us(call, &pace)) / measured_us - 1.0).abs();
            all += error;
            if call.bytes >= LARGE {
                large += error;
                count += 1.0;
            }
        }
        (all / self.rows.len() as f64, (count > 0.0).then_some(large / count))
    }

    fn loss(&self, constants: &Constants) -> f64 {
        let (all, large) = self.errors(constants);
        all + large.unwrap_or(0.0)
    }

    fn score(&self, constants: &Constants) -> Score {
        let (all, large) = self.errors(constants);
        Score { name: self.name.clone(), error: 100.0 * all, large_error: large.map(|it| 100.0 * it) }
    }
}

impl Tables {
    /// Reads `index.csv` in a folder, and the table of each run that it lists and does not mark as unscored.
    ///
    /// # Errors
    ///
    /// With the file, the line and the cause.
    pub fn read(folder: &Path) -> Result<Self> {
        let (file, runs) = rows::<Run>(&folder.join("index.csv"))?;
        let scored = runs.into_iter().filter(|(_, run)| run.scored != Some(0));
        let tables = scored.map(|(line, run)| Table::read(folder, run).map_err(|cause| cause.at(&file, line)));
        let tables = tables.collect::<Result<Vec<_>>>()?;
        ensure!(!tables.is_empty(), "{file} lists no run to score");
        Ok(Self(tables))
    }

    /// The score of each table, and last their mean.
    pub fn scores(&self, constants: &Constants) -> Vec<Score> {
        with_mean(self.0.iter().map(|table| table.score(constants)).collect())
    }

    /// The constants that fit all tables best.
    pub fn fit(&self) -> Constants {
        fit(&Vec::from_iter(&self.0))
    }

    /// As [`Self::scores`], each by constants that were fitted without any table of its cluster.
    pub fn held_out_scores(&self, progress: fn(&str, f64)) -> Vec<Score> {
        let mut fitted = std::collections::BTreeMap::new();
        let score = |(at, table): (usize, &Table)| {
            progress("leaving out each cluster", at as f64 / self.0.len() as f64);
            let others = || fit(&Vec::from_iter(self.0.iter().filter(|other| other.cluster != table.cluster)));
            table.score(fitted.entry(table.cluster.clone()).or_insert_with(others))
        };
        with_mean(self.0.iter().enumerate().map(score).collect())
    }
}

fn with_mean(mut scores: Vec<Score>) -> Vec<Score> {
    let mean = |errors: Vec<f64>| (!errors.is_empty()).then(|| errors.iter().sum::<f64>() / errors.len() as f64);
    let error = mean(scores.iter().map(|score| score.error).collect()).unwrap_or(0.0);
    let large_error = mean(scores.iter().filter_map(|score| score.large_error).collect());
    scores.push(Score { name: "mean".into(), error, large_error });
    scores
}

fn fit(tables: &[&Table]) -> Constants {
    let mut best = Constants::priors();
    let priors: Vec<_> = best.knobs().into_iter().map(|(owner, (_, _, value))| (owner, *value)).collect();
    let is_seen = |&knob: &usize| tables.iter().any(|table| table.owners.contains(&priors[knob].0));
    let seen: Vec<_> = (0..priors.len()).filter(is_seen).collect();
    let mut losses: Vec<_> = tables.iter().map(|table| table.loss(&best)).collect();
    let mut random = fastrand::Rng::with_seed(0);
    for trial in (0..TRIALS).filter(|_| !seen.is_empty()) {
        // Constants trade off against each other, so up to three move at once, by steps that shrink as the search ends.
        let mut tried = best.clone();
        let mut moved = Vec::new();
        let mut change = 0.0;
        let mut knobs = tried.knobs();
        let widest = 1.5 * (1.0 - f64::from(trial) / f64::from(TRIALS)) + 0.05;
        for _ in 0..random.u8(1..=3) {
            let knob = seen[random.usize(..seen.len())];
            let (owner, prior) = priors[knob];
            let (_, (_, range, value)) = &mut knobs[knob];
            let pull = |value: f64| PULL * (value / prior).ln().powi(2);
            let stepped = **value * (widest * (2.0 * random.f64() - 1.0).powi(3)).exp();
            let rounded = format!("{stepped:.2e}").parse().unwrap_or(stepped).clamp(*range.start(), *range.end());
            change += pull(rounded) - pull(std::mem::replace(*value, rounded));
            moved.push(owner);
        }
        let again = |(table, &loss): (&&Table, &f64)| {
            if table.owners.iter().any(|owner| moved.contains(owner)) { table.loss(&tried) } else { loss }
        };
        let next: Vec<_> = tables.iter().zip(&losses).map(again).collect();
        if change + next.iter().sum::<f64>() < losses.iter().sum() {
            best = tried;
            losses = next;
        }
    }
    best
}

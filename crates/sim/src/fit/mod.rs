//! Fits the [`Constants`] to measured calls and steps, and says how well such a fit carries to what it did not see.

mod calls;
mod log;
mod search;
mod sheet;
mod steps;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

pub use calls::Setup;

use crate::accuracy::{CallKind, StepKind};
use crate::constants::{FittedCalls, FittedSteps, Owner};
use crate::error::{ensure, error};
use crate::text::{self, quoted};
use crate::workload::Precision;
use crate::{Constants, Result};

/// A fit is refused if its mean error, or that of one table, is above this. Published ones stay below half of it.
const MOST_MEAN_PERCENT: f64 = 25.0;
const MOST_TABLE_PERCENT: f64 = 60.0;

/// Mean relative errors, in percent.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The table or the step, or what the mean or the median is of.
    pub name: String,
    /// For a table, from 1 KiB.
    #[serde(rename = "error_percent")]
    pub error: f64,
    /// From 64 MiB, if there are such sizes.
    #[serde(rename = "large_error_percent")]
    pub large_error: Option<f64>,
    /// The cluster that it was simulated on.
    pub cluster: Option<String>,
}

/// Measured nccl-tests tables, and measured training steps.
#[derive(Default)]
pub struct Measurements {
    tables: Vec<calls::Table>,
    steps: Vec<steps::Run>,
    /// What had to be assumed or left out.
    pub notes: Vec<String>,
    /// The files that they were read from.
    pub files: Vec<PathBuf>,
}

impl Measurements {
    /// Reads outputs of nccl-tests, folders of them, folders with an `index.csv`, and CSV files of a table or of steps.
    ///
    /// `setup` has what the outputs of nccl-tests do not say. If `only` is not empty, the runs of an index whose names
    /// start with one of its entries are read, whether they are marked as scored or not.
    ///
    /// # Errors
    ///
    /// With the file, the line and the cause.
    pub fn read(paths: &[PathBuf], setup: &Setup, only: &[String]) -> Result<Self> {
        let mut all = Self::default();
        let has_ending = |path: &Path, endings: &[&str]| {
            path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
        };
        for path in paths {
            let index = if path.is_dir() { path.join("index.csv") } else { path.clone() };
            all.files.push(index.clone());
            if index.ends_with("index.csv") && index.exists() {
                all.tables.extend(calls::read_index(&index, setup, only, &mut all.notes)?);
            } else if path.is_dir() {
                let entries = path.read_dir().map_err(|cause| error!("{}: {cause}", path.display()))?;
                let mut logs: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
                logs.retain(|file| has_ending(file, &["log", "out", "txt"]));
                logs.sort();
                ensure!(
                    !logs.is_empty(),
                    "{} has no index.csv, and no file that ends in .log, .out or .txt",
                    path.display()
                );
                for file in logs {
                    all.tables.extend(calls::read_log(&file, setup, &mut all.notes)?);
                }
            } else if has_ending(path, &["csv", "tsv"]) {
                all.add_sheet(path, setup)?;
            } else {
                all.tables.extend(calls::read_log(path, setup, &mut all.notes)?);
            }
        }
        all.files.extend(all.tables.iter().map(|table| table.file.clone()));
        ensure!(!all.tables.is_empty() || !all.steps.is_empty(), "there is no measurement to fit");
        Ok(all)
    }

    /// Adds a CSV file, whose header tells whether it has a table or steps.
    fn add_sheet(&mut self, path: &Path, setup: &Setup) -> Result<()> {
        let file = path.display().to_string();
        let has_column = |name| sheet::has_column(path, name);
        if has_column("bytes")? {
            self.tables.push(calls::read_sheet(path, stem(&file), setup).map_err(|cause| cause.within(&file))?);
        } else if has_column("step_s")? {
            self.steps.extend(steps::read(path, setup, &mut self.notes)?);
        } else {
            return Err(error!(
                "{file}: no header has the column bytes, as a table's has, or step_s, as that of steps"
            ));
        }
        Ok(())
    }

    /// The score of each table and their mean, then those of the steps and of each kind of step.
    ///
    /// # Errors
    ///
    /// If a step is too large to simulate.
    pub fn scores(&self, constants: &Constants) -> Result<Vec<Score>> {
        let of_tables = self.tables.iter().map(|table| table.score(constants)).collect();
        let of_steps = self.steps.iter().map(|run| run.score(constants)).collect::<Result<_>>()?;
        Ok([calls::with_mean(of_tables), steps::with_summaries(&self.steps, of_steps)].concat())
    }

    /// The constants that fit best. Those of hardware that no measurement shows stay as in `start`.
    ///
    /// # Errors
    ///
    /// If even they are far off.
    pub fn fit(&self, start: &Constants, progress: fn(&str, f64)) -> Result<Constants> {
        let for_calls = calls::fit(&Vec::from_iter(&self.tables), start);
        let mut fitted = steps::fit(&Vec::from_iter(&self.steps), &for_calls, progress)?;
        let mut scores: Vec<_> = self.tables.iter().map(|table| table.score(&fitted)).collect();
        let has_wild_table = scores.iter().any(|score| score.error > MOST_TABLE_PERCENT);
        scores.extend(self.steps.iter().map(|run| run.score(&fitted)).collect::<Result<Vec<_>>>()?);
        let mean = scores.iter().map(|score| score.error).sum::<f64>() / scores.len() as f64;
        let worst = scores.iter().max_by(|one, other| one.error.total_cmp(&other.error));
        if let Some(Score { name, error, cluster, .. }) = worst.filter(|_| has_wild_table || mean > MOST_MEAN_PERCENT) {
            return Err(error!(
                "the best fit is {mean:.0} % off, and {error:.0} % on {}, so it is refused. Check the unit of the times, \
                 and that the cluster is {}",
                quoted(name),
                cluster.as_deref().unwrap_or_default()
            ));
        }
        self.record(&scores, &mut fitted);
        Ok(fitted)
    }

    /// Writes down what was fitted, in place of earlier fits whose constants have moved. The tables' scores are first.
    fn record(&self, scores: &[Score], fitted: &mut Constants) {
        let (of_tables, of_steps) = scores.split_at(self.tables.len());
        fitted.fit_error_percent = None;
        // Every call and every step depends on constants that tables move.
        if !self.tables.is_empty() {
            fitted.fitted_calls.clear();
            fitted.fitted_steps.clear();
        }
        fitted
            .fitted_steps
            .retain(|it| self.steps.iter().all(|run| run.owner() != Owner::Compute(it.gpu.generation())));
        for (kind, tables, error_percent) in means(self.tables.iter().map(|table| table.kind), of_tables) {
            let CallKind { collective, gpu, fabric } = kind;
            fitted.fitted_calls.push(FittedCalls { collective, gpu, fabric, tables, error_percent });
        }
        for (kind, runs, error_percent) in means(self.steps.iter().map(steps::Run::kind), of_steps) {
            let StepKind { has_experts, gpu, precision } = kind;
            let is_fp8 = precision == Precision::Fp8;
            fitted.fitted_steps.push(FittedSteps { gpu, has_experts, is_fp8, runs, error_percent });
        }
    }

    /// As [`Self::scores`], each by constants that were fitted without any table of its cluster, or step of its model.
    ///
    /// # Errors
    ///
    /// As [`Self::scores`].
    pub fn held_out_scores(&self, start: &Constants, progress: fn(&str, f64)) -> Result<Vec<Score>> {
        let of_tables = calls::held_out_scores(&self.tables, start, progress);
        let for_calls = calls::fit(&Vec::from_iter(&self.tables), start);
        let of_steps = steps::held_out_scores(&self.steps, &for_calls, progress)?;
        Ok([calls::with_mean(of_tables), steps::with_summaries(&self.steps, of_steps)].concat())
    }

    /// Where a fit starts that has seen none of these measurements: `start`, with priors for what they can move.
    pub fn unfitted(&self, start: &Constants) -> Constants {
        let mut owners: Vec<_> = self.tables.iter().flat_map(|table| table.owners.clone()).collect();
        owners.extend(self.steps.iter().map(steps::Run::owner));
        let mut priors = Constants::priors();
        let mut unfitted = start.clone();
        for ((owner, (_, _, value)), (_, (_, _, prior))) in unfitted.knobs().into_iter().zip(priors.knobs()) {
            if owners.contains(&owner) {
                *value = *prior;
            }
        }
        unfitted
    }
}

/// Each kind, the number of its scores, and their mean to one decimal.
fn means<K: Ord>(kinds: impl Iterator<Item = K>, scores: &[Score]) -> Vec<(K, usize, f64)> {
    let mut errors = BTreeMap::<K, Vec<f64>>::new();
    kinds.zip(scores).for_each(|(kind, score)| errors.entry(kind).or_default().push(score.error));
    let mean = |errors: &[f64]| (10.0 * errors.iter().sum::<f64>() / errors.len() as f64).round() / 10.0;
    errors.into_iter().map(|(kind, errors)| (kind, errors.len(), mean(&errors))).collect()
}

fn stem(file: &str) -> String {
    let name = text::file_name(file);
    name.rsplit_once('.').map_or(name.clone(), |(stem, _)| stem.into())
}

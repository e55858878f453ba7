//! Loads the schedule files that a setting, a tuning table or a command names.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Mutex;

use tutti_plan::{Algorithm, file};
use tutti_sys::fork::PerProcess;
use tutti_sys::thread::unpoisoned;

use crate::SettingsError;

/// What stands before a file's path in the name of its algorithm, and so in a tuning table.
pub(crate) const PREFIX: &str = "file:";
/// Every rank gets all of a job's files.
const MAX_BYTES_IN_ALL: usize = 128 << 20;

/// The files of one job. Each is read once.
#[derive(Default)]
pub struct ScheduleFiles {
    /// By path.
    sources: BTreeMap<String, String>,
    /// By name and path.
    algorithms: HashMap<(String, String), Algorithm>,
}

impl ScheduleFiles {
    /// Files that another rank has read: the text for each path.
    pub fn received(sources: BTreeMap<String, String>) -> Self {
        Self { sources, algorithms: HashMap::new() }
    }

    /// The text of each file that has been loaded, by its path.
    pub fn into_sources(self) -> BTreeMap<String, String> {
        self.sources
    }

    /// The proved algorithm of the file at `path`.
    pub fn load(&mut self, path: &str) -> Result<Algorithm, SettingsError> {
        self.load_from(Path::new(""), path)
    }

    /// The same, where a relative `path` starts in `folder`. The algorithm's name has the path as it is given.
    pub(crate) fn load_from(&mut self, folder: &Path, path: &str) -> Result<Algorithm, SettingsError> {
        let whole = folder.join(path);
        let shown = whole.display().to_string();
        let name = format!("{PREFIX}{path}");
        let key = (name.clone(), shown.clone());
        if let Some(known) = self.algorithms.get(&key) {
            return Ok(known.clone());
        }
        if !self.sources.contains_key(&shown) {
            let source = self.read(&whole).map_err(|why| format!("cannot read the schedule file {shown}: {why}"));
            self.sources.insert(shown.clone(), source.map_err(SettingsError)?);
        }
        let algorithm = prove(&name, &self.sources[&shown]).map_err(|bad| {
            let separator = if bad.line.is_some() { "," } else { ":" };
            SettingsError(format!("schedule file {shown}{separator} {bad}"))
        })?;
        self.algorithms.insert(key, algorithm.clone());
        Ok(algorithm)
    }

    fn read(&self, path: &Path) -> Result<String, String> {
        let source = tutti_sys::text::read_lossy(path, file::MAX_BYTES as u64).map_err(|cause| cause.to_string())?;
        if source.len() + self.sources.values().map(String::len).sum::<usize>() > MAX_BYTES_IN_ALL {
            return Err(format!("a job's files may have {} MiB together", MAX_BYTES_IN_ALL >> 20));
        }
        Ok(source)
    }
}

/// A process proves a file once, however many ranks and communicators it has.
fn prove(name: &str, source: &str) -> Result<Algorithm, file::BadFile> {
    /// By name, the latest text and its algorithm.
    static PROVED: PerProcess<Mutex<HashMap<String, (String, Algorithm)>>> = PerProcess::new();
    let mut proved = unpoisoned(PROVED.get().lock());
    if let Some((_, algorithm)) = proved.get(name).filter(|(known, _)| known == source) {
        return Ok(algorithm.clone());
    }
    let algorithm = Algorithm::from_proved(name, file::read(source)?);
    proved.insert(name.into(), (source.into(), algorithm.clone()));
    Ok(algorithm)
}

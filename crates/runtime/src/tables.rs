//! Finds the job's tuning table and schedule files. Rank 0 reads them and all others get their text, so no two ranks
//! can choose differently.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once};

use serde::{Deserialize, Serialize};
use tutti_plan::{Algorithm, Collective};
use tutti_settings::{Level, ScheduleFiles, Settings, Table, TableChoice};
use tutti_sys::error::{Error, ErrorKind, Result};

/// What a job's choices go by, besides its settings. Cloning it is cheap.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    pub(crate) table: Option<Arc<Table>>,
    /// The files of the `schedules` setting, in its order.
    pub(crate) schedules: Arc<[Algorithm]>,
    /// A bit for each collective of which a call has been reported not to use those files.
    warned: Arc<AtomicU32>,
}

impl Tuning {
    /// True once for each collective.
    pub(crate) fn should_warn(&self, collective: Collective) -> bool {
        let bit = 1 << collective as u32;
        self.warned.fetch_or(bit, Ordering::Relaxed) & bit == 0
    }
}

/// A [`Tuning`] as it crosses between ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Text {
    table: Option<TableText>,
    schedules: Vec<String>,
    /// By path, the schedule files that the table or the setting names.
    files: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct TableText {
    path: String,
    source: String,
}

impl Text {
    pub fn parse(self) -> Result<Tuning> {
        let mut files = ScheduleFiles::received(self.files);
        let schedules = self.schedules.iter().map(|path| files.load(path)).collect::<Result<_, _>>()?;
        let table = self.table.map(|table| Table::parse_with(Path::new(&table.path), &table.source, &mut files));
        Ok(Tuning { table: table.transpose()?.map(Arc::new), schedules, warned: Arc::default() })
    }
}

/// What names the machines that can share a table.
pub fn machine_kind(settings: &Settings) -> String {
    crate::locality::source(settings).kind()
}

/// The table and the schedule files that the settings lead to on this machine.
pub fn find_tuning(settings: &Settings) -> Result<Tuning> {
    find(settings)?.parse()
}

/// The same as text, which is known to parse.
pub(crate) fn find(settings: &Settings) -> Result<Text> {
    let mut files = ScheduleFiles::default();
    for path in &settings.schedules {
        files.load(path)?;
    }
    let table = find_table(settings, &mut files)?;
    Ok(Text { table, schedules: settings.schedules.clone(), files: files.into_sources() })
}

fn find_table(settings: &Settings, files: &mut ScheduleFiles) -> Result<Option<TableText>> {
    match read(settings, files) {
        // A table that nobody has named only makes a job faster, and so must not stop it.
        Err(error) if !matches!(&settings.table, TableChoice::At(named) if !named.is_dir()) => {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| settings.log(Level::Warn, format_args!("the cost model chooses: {error}")));
            Ok(None)
        }
        other => other,
    }
}

fn read(settings: &Settings, files: &mut ScheduleFiles) -> Result<Option<TableText>> {
    if settings.table == TableChoice::Off {
        return Ok(None);
    }
    let machine = machine_kind(settings);
    let Some(path) = settings.table.path(settings, &machine) else { return Ok(None) };
    let refuse = |cause: &dyn std::fmt::Display| {
        let remedy = "Correct it, make a new one with `tutti tune --replace`, or set TUTTI_TABLE=off";
        Error::new(ErrorKind::Setting, format!("{cause}. {remedy}"))
    };
    let Some(source) = Table::source(&path).map_err(|error| refuse(&error))? else {
        if let TableChoice::At(named) = &settings.table
            && !named.is_dir()
        {
            return Err(refuse(&format_args!("the `table` setting names {}, which does not exist", named.display())));
        }
        settings
            .log(Level::Info, format_args!("there is no tuning table {}, so the cost model chooses", path.display()));
        return Ok(None);
    };
    let table = Table::parse_with(&path, &source, files).map_err(|error| refuse(&error))?;
    table.check_machine(&machine).map_err(|error| refuse(&error))?;
    settings.log(Level::Info, format_args!("the job uses the {} rules of {}", table.rules().len(), path.display()));
    Ok(Some(TableText { path: path.display().to_string(), source }))
}

//! Finds the job's tuning table. Rank 0 reads it and all others get its text, so no two ranks can choose differently.

use std::path::Path;
use std::sync::{Arc, Once};

use serde::{Deserialize, Serialize};
use tutti_settings::{Level, Settings, Table, TableChoice};
use tutti_sys::error::{Error, ErrorKind, Result};

/// A table as it crosses between ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Text {
    path: String,
    source: String,
}

impl Text {
    pub fn parse(&self) -> Result<Arc<Table>> {
        Ok(Arc::new(Table::parse(Path::new(&self.path), &self.source)?))
    }
}

/// What names the machines that can share a table.
pub fn machine_kind(settings: &Settings) -> String {
    crate::locality::source(settings).kind()
}

/// The table that the settings lead to on this machine, if there is one.
pub fn find_table(settings: &Settings) -> Result<Option<Arc<Table>>> {
    find(settings)?.as_ref().map(Text::parse).transpose()
}

/// The same as text, which is known to parse.
pub(crate) fn find(settings: &Settings) -> Result<Option<Text>> {
    match read(settings) {
        // A table that nobody has named only makes a job faster, and so must not stop it.
        Err(error) if !matches!(&settings.table, TableChoice::At(named) if !named.is_dir()) => {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| settings.log(Level::Warn, format_args!("the cost model chooses: {error}")));
            Ok(None)
        }
        other => other,
    }
}

fn read(settings: &Settings) -> Result<Option<Text>> {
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
    let table = Table::parse(&path, &source).map_err(|error| refuse(&error))?;
    table.check_machine(&machine).map_err(|error| refuse(&error))?;
    settings.log(Level::Info, format_args!("the job uses the {} rules of {}", table.rules().len(), path.display()));
    Ok(Some(Text { path: path.display().to_string(), source }))
}

//! The table's file, which a job that starts at any moment finds whole, either old or new.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use tutti_runtime::{Settings, machine_kind};
use tutti_settings::{Table, TableChoice};

use crate::Result;

/// Where a table is kept.
pub struct Store {
    /// With links followed, so that they stay links.
    path: PathBuf,
    machine: String,
    replaces: bool,
    /// Whether a job with these settings would find it.
    pub is_found: bool,
}

impl Store {
    /// Makes the folder, and checks that the table can be read and written before any time is spent on it.
    pub fn open(settings: &Settings, output: Option<&Path>, replaces: bool) -> Result<Self> {
        let machine = machine_kind(settings);
        let found = settings.table.path(settings, &machine);
        let given = output.and_then(|path| TableChoice::At(path.into()).path(settings, &machine));
        let Some(named) = given.or(found.clone()) else {
            let why = match settings.table {
                TableChoice::Off => "the `table` setting is off",
                _ => "neither XDG_DATA_HOME nor HOME is set",
            };
            return Err(format!("{why}, so there is no place for the table; give --output or --dry-run").into());
        };
        let resolve = |path: &PathBuf| fs::canonicalize(path).or_else(|_| std::path::absolute(path));
        let path = resolve(&named)?;
        let is_found = found.is_some_and(|found| resolve(&found).is_ok_and(|found| found == path));
        let this = Self { path, machine, replaces, is_found };
        if fs::metadata(&this.path).is_ok_and(|it| !it.is_file()) {
            return Err(this.refusal(io::Error::other("it is not a regular file")));
        }
        fs::create_dir_all(this.folder()).and_then(|()| this.draft()).map_err(|cause| this.refusal(cause))?;
        this.read()?;
        Ok(this)
    }

    /// The file, with links followed.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn refusal(&self, cause: io::Error) -> Box<dyn std::error::Error> {
        format!("cannot write the tuning table {}: {cause}", self.path.display()).into()
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().prefix(".tutti-").permissions(Permissions::from_mode(0o666)).tempfile_in(self.folder())
    }

    fn read(&self) -> Result<Table> {
        let empty = Table::new(self.path.clone(), &self.machine);
        if self.replaces {
            return Ok(empty);
        }
        let parse = |source: String| {
            Table::parse(&self.path, &source).and_then(|table| table.check_machine(&self.machine).map(|()| table))
        };
        let table = Table::source(&self.path).and_then(|source| source.map_or(Ok(empty), parse));
        Ok(table.map_err(|error| format!("{error}. Correct it, or give --replace or another --output"))?)
    }

    /// Changes the table as it is now, which another tuner may have added to since it was opened.
    pub fn update(&self, change: impl FnOnce(&mut Table)) -> Result<()> {
        let folder = File::open(self.folder()).map_err(|cause| self.refusal(cause))?;
        // Some network file systems have no locks. There, of two tuners that end at the same instant one may be lost.
        let _ = folder.lock();
        let mut table = self.read()?;
        change(&mut table);
        let text = table.to_string();
        let write = || {
            if text.len() > Table::MAX_BYTES {
                return Err(io::Error::other(format!("it would be larger than {} KiB", Table::MAX_BYTES >> 10)));
            }
            let mut draft = self.draft()?;
            if let Ok(old) = fs::metadata(&self.path) {
                draft.as_file().set_permissions(old.permissions())?;
            }
            draft.write_all(text.as_bytes())?;
            draft.as_file().sync_all()?;
            Ok(draft.persist(&self.path).map(drop)?)
        };
        write().map_err(|cause| self.refusal(cause))
    }
}

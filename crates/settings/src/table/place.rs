//! Where a machine's table is kept.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::Settings;
use crate::syntax::{Flag, Refusal, Syntax, Text, canonical};

/// Which tuning table a job uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TableChoice {
    /// The one for this kind of machine in the user's data folder, if there is one.
    Auto,
    /// None.
    Off,
    /// This file, or the one for this kind of machine in this folder.
    At(PathBuf),
}

impl Syntax for TableChoice {
    type Value = Self;

    fn allowed() -> String {
        "`auto`, `off`, or the path of a table or of a folder of tables".into()
    }

    fn parse(text: &str) -> Result<Self, Refusal> {
        Ok(match Flag::parse(text) {
            Ok(true) => Self::Auto,
            Ok(false) => Self::Off,
            Err(_) if canonical(text) == "auto" => Self::Auto,
            Err(_) => Self::At(Text::parse(text)?.into()),
        })
    }

    fn show(value: &Self) -> String {
        match value {
            Self::Auto => "auto".into(),
            Self::Off => "off".into(),
            Self::At(path) => path.display().to_string(),
        }
    }
}

/// The user's folder of tables, by the XDG Base Directory rules, under which a relative path counts as not set.
pub(crate) fn folder(variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let absolute = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(absolute("XDG_DATA_HOME").or_else(|| Some(absolute("HOME")?.join(".local/share")))?.join("tutti/tables"))
}

impl TableChoice {
    /// The file that this stands for on a kind of machine. It may not exist.
    pub fn path(&self, settings: &Settings, machine: &str) -> Option<PathBuf> {
        let within = |folder: &PathBuf| folder.join(format!("{machine}.toml"));
        match self {
            Self::Auto => settings.table_folder.as_ref().map(within),
            Self::Off => None,
            Self::At(path) if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                Some(within(path))
            }
            Self::At(path) => Some(path.clone()),
        }
    }
}

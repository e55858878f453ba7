//! Layers the file, the environment and code, and remembers which gave each value.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use crate::declarations::DECLARATIONS;
use crate::error::did_you_mean;
use crate::syntax::{Refusal, canonical};
use crate::{Level, Settings, SettingsError, file, suggest, table};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// The file that `TUTTI_CONFIG` names.
    File {
        /// The file.
        path: PathBuf,
        /// The line of the key, from 1.
        line: usize,
    },
    /// The environment variable of this name.
    Environment(String),
    /// [`Settings::set`].
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => out.write_str("default"),
            Self::File { path, line } => write!(out, "{}, line {line}", path.display()),
            Self::Environment(variable) => write!(out, "environment variable {variable}"),
            Self::Code => out.write_str("code"),
        }
    }
}

/// One row of the listing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The name in the file and in code.
    pub name: &'static str,
    /// The name in the environment.
    pub variable: String,
    /// The value as it would be written, empty if there is none. A secret is masked.
    pub value: String,
    /// Where the value came from.
    pub origin: Origin,
}

impl Settings {
    /// Reads the process's environment and the file that it names. The first call warns about unknown variables.
    pub fn load() -> Result<Self, SettingsError> {
        static WARNED: Once = Once::new();
        let (settings, warnings) = Self::load_from(std::env::vars_os())?;
        WARNED.call_once(|| warnings.iter().for_each(|warning| settings.log(Level::Warn, format_args!("{warning}"))));
        Ok(settings)
    }

    /// Like [`Self::load`] with the given environment, and returns the warnings instead of printing them.
    pub fn load_from(
        environment: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<(Self, Vec<String>), SettingsError> {
        let mut variables: BTreeMap<String, OsString> = environment
            .into_iter()
            .map(|(name, value)| (name.into().to_string_lossy().into_owned(), value.into()))
            .collect();
        let table_folder = table::folder(|name| variables.get(name).cloned());
        variables.retain(|name, value| name.starts_with("TUTTI_") && !value.is_empty());
        // The project's tests find their data, the launchers and the libraries through these.
        variables.remove("TUTTI_REFERENCE_DATA");
        variables.retain(|name, _| !name.starts_with("TUTTI_TEST_"));

        let mut settings = Self { table_folder, ..Self::default() };
        if let Some(path) = variables.remove("TUTTI_CONFIG") {
            for file::Assignment { key, text, origin } in file::read(Path::new(&path))? {
                settings.assign(&key, &text, origin)?;
            }
        }
        for declaration in DECLARATIONS {
            let Some((variable, value)) = variables.remove_entry(&declaration.variable()) else { continue };
            let origin = Origin::Environment(variable);
            let text = value.to_str().ok_or_else(|| SettingsError(format!("{origin}: the value is not UTF-8 text")))?;
            settings.assign(declaration.name, text, origin)?;
        }
        Ok((settings, variables.keys().map(|variable| unknown_variable(variable)).collect()))
    }

    /// Overrides a setting, with name and value spelled as in the file. After an error nothing has changed.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), SettingsError> {
        self.assign(&canonical(name), value, Origin::Code)
    }

    /// Every setting with its value and origin.
    pub fn list(&self) -> Vec<Entry> {
        let entries = DECLARATIONS.iter().zip(&self.origins).map(|(declaration, origin)| Entry {
            name: declaration.name,
            variable: declaration.variable(),
            value: (declaration.show)(self),
            origin: origin.clone(),
        });
        entries.collect()
    }

    /// The names and values of the settings that all ranks must share. Equal values are spelled alike.
    pub fn shared_config(&self) -> Vec<(&'static str, String)> {
        const SHARED: &[&str] = &[
            "algorithm",
            "hierarchy",
            "levels",
            "network_algorithm",
            "host_algorithm",
            "segment",
            "reproducible",
            "compression",
            "copy",
        ];
        let shared = DECLARATIONS.iter().filter(|declaration| SHARED.contains(&declaration.name));
        shared.map(|declaration| (declaration.name, (declaration.show)(self))).collect()
    }

    fn assign(&mut self, name: &str, text: &str, origin: Origin) -> Result<(), SettingsError> {
        let place = if origin == Origin::Code { String::new() } else { format!("{origin}: ") };
        let refuse = |why: String| SettingsError(place.clone() + &why);
        let index = names().position(|known| known == name).ok_or_else(|| {
            let hint = did_you_mean(name.trim_start_matches("tutti_"), names());
            refuse(format!("there is no setting {name:?}{hint}; `tutti settings` lists them"))
        })?;
        let declaration = &DECLARATIONS[index];
        if declaration.confidential && matches!(origin, Origin::File { .. }) {
            return Err(refuse(format!("a file may not hold `{name}`; set {} instead", declaration.variable())));
        }
        (declaration.assign)(self, text).map_err(|refusal| {
            let reason = match refusal {
                Refusal::NotAllowed => String::new(),
                Refusal::Unknown { name, hint, .. } if name == text.trim() => hint,
                Refusal::Unknown { what, name, hint } => format!(": there is no {what} {name:?}{hint}"),
                Refusal::Because(reason) => format!(": {reason}"),
            };
            refuse(format!("setting `{name}` cannot be {text:?}{reason}; it takes {}", (declaration.allowed)()))
        })?;
        self.origins[index] = origin;
        Ok(())
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    DECLARATIONS.iter().map(|declaration| declaration.name)
}

fn unknown_variable(variable: &str) -> String {
    let hint = match suggest(&canonical(variable.trim_start_matches("TUTTI_")), names().chain(["config"])) {
        Some(name) => format!("did you mean TUTTI_{}?", name.to_ascii_uppercase()),
        None => "`tutti settings` lists them".into(),
    };
    format!("{variable} is not a setting and is ignored; {hint}")
}

//! Settings from the environment, with the program's on top.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use tutti_settings::{Origin, Settings};

use crate::error::exception;

/// Values by name, spelled as in the settings file.
pub type Overrides = BTreeMap<String, String>;

pub fn load(overrides: &Overrides) -> PyResult<Settings> {
    let loaded = Settings::load().and_then(|mut settings| {
        overrides.iter().try_for_each(|(name, value)| settings.set(name, value)).map(|()| settings)
    });
    loaded.map_err(|error| exception(error.into()))
}

/// The value that the environment or the settings file gives to a setting, if either does.
#[pyfunction]
pub fn setting(name: &str) -> PyResult<Option<String>> {
    let entry = load(&Overrides::new())?.list().into_iter().find(|entry| entry.name == name);
    Ok(entry.filter(|entry| entry.origin != Origin::Default).map(|entry| entry.value))
}

//! Settings by name, so that adding one changes no type here.

use std::fmt;

use crate::Result;

/// What a communicator is made with. `tutti settings --reference` explains each setting.
///
/// `Settings::default()` has the defaults alone, whatever the environment says.
///
/// ```
/// let mut settings = tutti_ccl::Settings::load()?;
/// settings.set("timeout", 30)?.set("algorithm", "allreduce:ring")?;
/// assert_eq!(settings.get("timeout").as_deref(), Some("30"));
/// assert!(settings.set("timeout", "soon").is_err());
/// let comm = tutti_ccl::Communicator::from_settings(&settings)?;
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Settings(pub(crate) tutti_core::Settings);

impl Settings {
    /// Reads the `TUTTI_*` variables, and beneath them the TOML file that `TUTTI_CONFIG` names.
    pub fn load() -> Result<Self> {
        Ok(Self(tutti_core::Settings::load()?))
    }

    /// Overrides a setting, with name and value spelled as in the file.
    pub fn set(&mut self, name: &str, value: impl fmt::Display) -> Result<&mut Self> {
        self.0.set(name, &value.to_string())?;
        Ok(self)
    }

    /// A setting's value as `tutti settings` lists it, or `None` if it has none or there is no such setting.
    pub fn get(&self, name: &str) -> Option<String> {
        self.0
            .list()
            .into_iter()
            .find(|entry| entry.name == name)
            .map(|entry| entry.value)
            .filter(|value| !value.is_empty())
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_map().entries(self.0.list().into_iter().map(|entry| (entry.name, entry.value))).finish()
    }
}

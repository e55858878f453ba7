//! What is said when a setting is wrong.

use std::fmt;

/// A setting that cannot be used. The text names it, where it was given, its value and what is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingsError(pub(crate) String);

impl fmt::Display for SettingsError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for SettingsError {}

impl From<SettingsError> for tutti_sys::error::Error {
    fn from(error: SettingsError) -> Self {
        Self::new(tutti_sys::error::ErrorKind::Setting, error.to_string())
    }
}

/// The name that `given` is most likely a misspelling of, if one is close.
pub fn suggest<'a>(given: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Jaro-Winkler forgives both slips and shortened names. Unrelated words of this length score up to about 0.7.
    let scored = names.into_iter().map(|name| (strsim::jaro_winkler(given, name), name));
    scored.filter(|(score, _)| *score > 0.78).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// A suggestion to append to a message, or nothing.
pub(crate) fn did_you_mean<'a>(given: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    suggest(given, names).map(|name| format!(" (did you mean `{name}`?)")).unwrap_or_default()
}

//! Reads the TOML file into the text that every source of settings shares.

use std::path::Path;

use toml::de::{DeTable, DeValue};

use crate::syntax::canonical;
use crate::{Origin, SettingsError};

/// The largest file that is read.
pub(crate) const MAX_BYTES: usize = 64 << 10;

/// The newest format that this release understands.
pub(crate) const VERSION: u64 = 1;

/// A key of the file with its value.
pub(crate) struct Assignment {
    pub key: String,
    pub text: String,
    pub origin: Origin,
}

/// The file's assignments, in the order written, without `version`.
pub(crate) fn read(path: &Path) -> Result<Vec<Assignment>, SettingsError> {
    let source = tutti_sys::text::read(path, MAX_BYTES as u64)
        .map_err(|cause| SettingsError(format!("cannot read {}, named by TUTTI_CONFIG: {cause}", path.display())))?;
    let at = |offset: usize| {
        let line = 1 + source.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Origin::File { path: path.to_owned(), line }
    };
    // The parser's full report quotes the line, which might hold a secret.
    let table = DeTable::parse(&source).map_err(|error| {
        SettingsError(format!("{}: not valid TOML: {}", at(error.span().unwrap_or_default().start), error.message()))
    })?;

    // The version goes first: a newer file may be wrong by today's rules anywhere else.
    let mut pairs: Vec<_> = table.get_ref().iter().collect();
    pairs.sort_by_key(|(key, _)| (canonical(key.get_ref()) != "version", key.span().start));

    let mut assignments: Vec<Assignment> = Vec::new();
    for (key, value) in pairs {
        let origin = at(key.span().start);
        let key = canonical(key.get_ref());
        let refuse = |why: String| Err(SettingsError(format!("{origin}: {why}")));
        let Some(text) = text(value.get_ref()) else {
            return refuse(format!(
                "{key:?} must be a string, number, boolean or flat list; the file has no tables or nesting"
            ));
        };
        if let Some(earlier) = assignments.iter().find(|earlier| earlier.key == key) {
            return refuse(format!("{key:?} is already set in {}", earlier.origin));
        }
        if key == "version" && !text.trim().parse().is_ok_and(|version| (1..=VERSION).contains(&version)) {
            return refuse(format!("the file has version {text:?}, but this release reads only version {VERSION}"));
        }
        assignments.push(Assignment { key, text, origin });
    }
    assignments.retain(|assignment| assignment.key != "version");
    Ok(assignments)
}

fn text(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::Array(items) => {
            Some(items.iter().map(|item| scalar(item.get_ref())).collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => scalar(value),
    }
}

pub(crate) fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(
            i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.to_string(), |number| number.to_string()),
        ),
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

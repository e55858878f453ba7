//! Files, lines, numbers and names as people write them.

use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::Result;
use crate::error::error;

const MAX_FILE_MIB: u64 = 256;

/// A file's name, and its text.
pub(crate) fn read(path: &Path) -> Result<(String, String)> {
    let name = path.display().to_string();
    let text = tutti_sys::text::read(path, MAX_FILE_MIB << 20).map_err(|cause| error!("{name}: {cause}"))?;
    Ok((name, text))
}

/// The same for another program's log, in which any bytes may stand between the lines that count.
#[cfg(feature = "studies")]
pub(crate) fn read_lossy(path: &Path) -> Result<(String, String)> {
    let name = path.display().to_string();
    let text = tutti_sys::text::read_lossy(path, MAX_FILE_MIB << 20).map_err(|cause| error!("{name}: {cause}"))?;
    Ok((name, text))
}

/// The number and the words of each line that has any.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let all = text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
    (1..).zip(all.map(|line| line.split_whitespace().collect::<Vec<_>>())).filter(|(_, words)| !words.is_empty())
}

/// Reads TOML, naming the line of a mistake.
fn toml<T: DeserializeOwned>(file: &str, text: &str) -> Result<T> {
    let line = |cause: &toml::de::Error| line_at(text, cause.span().map_or(0, |span| span.start));
    if let Err(cause) = toml::from_str::<toml::Table>(text) {
        let line = line(&cause);
        let found = quoted(text.lines().nth(line - 1).unwrap_or_default().trim());
        let why = if cause.message().contains("duplicate") {
            "repeats a key or a section"
        } else {
            "is not TOML; write `key = value` or `[section]`, with words in quotes and comments after #"
        };
        return Err(error!("{found} {why}").at(file, line));
    }
    toml::from_str(text).map_err(|cause| reworded(cause.message()).at(file, line(&cause)))
}

/// Serde's complaint about a key or a value, in the words of those who edit the file.
pub(crate) fn reworded(message: &str) -> crate::Error {
    let message = message.trim_end();
    let (found, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
    if let Some(key) = found.strip_prefix("unknown field ") {
        let key = quoted(key.trim_matches('`'));
        return error!("{key} is not a known key here; the choices are {}", expected.trim_start_matches("one of "));
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return error!("the key {key} is missing");
    }
    let wanted = match expected {
        "" => return crate::Error(tutti_sys::text::plain(message)),
        "u32" | "u64" => "a whole number from 0",
        "f64" => "a number",
        "a boolean" => "true or false",
        "a string" | "path string" => "text in quotes",
        "a sequence" => "a list",
        _ => "a section of keys",
    };
    error!("this value must be {wanted}")
}

/// Reads the version first, so that a later one is not blamed for its keys.
pub(crate) fn versioned_toml<T: DeserializeOwned>(file: &str, text: &str, latest: u32) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: toml::Spanned<u32>,
    }
    let Versioned { version } = toml(file, text)?;
    if !(1..=latest).contains(version.get_ref()) {
        let cause = error!("version {version} is not known; this Tutti reads up to version {latest}");
        return Err(cause.at(file, line_at(text, version.span().start)));
    }
    toml(file, text)
}

/// Reads JSON, naming the line of a mistake. `what` is what the file should be.
pub(crate) fn json<T: DeserializeOwned>(file: &str, text: &str, what: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| {
        let why = match cause.classify() {
            serde_json::error::Category::Data => {
                let message = cause.to_string();
                reworded(message.rsplit_once(" at line ").map_or(&message, |(start, _)| start)).0
            }
            serde_json::error::Category::Eof if text.trim().is_empty() => "it is empty".into(),
            serde_json::error::Category::Eof => "it is cut short".into(),
            _ => format!("it stops being JSON at column {}; check the commas, quotes and brackets", cause.column()),
        };
        error!("this is not {what}: {why}").at(file, cause.line().max(1))
    })
}

/// The last part of a file's path.
pub(crate) fn file_name(file: &str) -> String {
    Path::new(file).file_name().unwrap_or_default().to_string_lossy().into()
}

/// The number of the line that holds a byte.
fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// A word fit for a message: short, and free of control characters.
pub(crate) fn quoted(word: &str) -> String {
    format!("`{}`", word.chars().take(60).flat_map(char::escape_debug).collect::<String>())
}

pub(crate) fn number(word: &str, what: &str, range: RangeInclusive<f64>) -> Result<f64> {
    let value = word.parse().ok().filter(|value| range.contains(value));
    value.ok_or_else(|| {
        error!("{what} must be a number from {} to {}, not {}", range.start(), range.end(), quoted(word))
    })
}

pub(crate) fn whole(word: &str, what: &str, range: RangeInclusive<u32>) -> Result<u32> {
    let value = word.parse().ok().filter(|value| range.contains(value));
    let (low, high) = range.into_inner();
    value.ok_or_else(|| error!("{what} must be a whole number from {low} to {high}, not {}", quoted(word)))
}

/// Whether two names differ only in letter case, `-` and `_`.
pub(crate) fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"-_".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(left).eq(letters(right))
}

/// Declares an enum whose values people name in commands and files.
macro_rules! named {
    ($(#[$doc:meta])+ $kind:ident, $noun:literal { $($(#[$about:meta])+ $value:ident = $name:literal,)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        #[non_exhaustive]
        pub enum $kind {
            $($(#[$about])+ #[serde(rename = $name)] $value,)+
        }

        impl $kind {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$value),+];

            /// The spelling in commands, files and reports.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$value => $name,)+
                }
            }
        }

        impl std::str::FromStr for $kind {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::ALL.iter().copied().find(|it| $crate::text::same_name(it.name(), text.trim())).ok_or_else(|| {
                    let text = $crate::text::quoted(text);
                    let names = [$($name),+].join(", ");
                    $crate::Error(format!("{text} is not a known {}; the choices are {names}", $noun))
                })
            }
        }

        impl TryFrom<String> for $kind {
            type Error = $crate::Error;

            fn try_from(text: String) -> $crate::Result<Self> {
                text.parse()
            }
        }

        impl std::fmt::Display for $kind {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.pad(self.name())
            }
        }
    };
}

pub(crate) use named;

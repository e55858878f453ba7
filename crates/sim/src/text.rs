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

/// The number and the words of each line that has any.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let all = text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
    (1..).zip(all.map(|line| line.split_whitespace().collect::<Vec<_>>())).filter(|(_, words)| !words.is_empty())
}

/// Reads TOML, naming the line of a mistake.
fn toml<T: DeserializeOwned>(file: &str, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        error!("{}", cause.message().trim_end()).at(file, line_at(text, cause.span().map_or(0, |span| span.start)))
    })
}

/// Reads the version first, so that a later one is not blamed for its keys.
pub(crate) fn versioned_toml<T: DeserializeOwned>(file: &str, text: &str) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: toml::Spanned<u32>,
    }
    let Versioned { version } = toml(file, text)?;
    if *version.get_ref() != 1 {
        let cause = error!("version {version} is not known; this Tutti reads version 1");
        return Err(cause.at(file, line_at(text, version.span().start)));
    }
    toml(file, text)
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

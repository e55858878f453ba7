//! Why a question cannot be answered.

use std::fmt;

/// A cause in plain words, after the file and line that it is in, if any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(pub(crate) String);

/// The answer to a question.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn at(self, file: &str, line: usize) -> Self {
        Self(format!("{file}:{line}: {self}"))
    }

    /// The same after the file's name, unless it starts with that.
    #[cfg(feature = "studies")]
    pub(crate) fn within(self, file: &str) -> Self {
        if self.0.starts_with(&format!("{file}:")) { self } else { Self(format!("{file}: {self}")) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

macro_rules! error {
    ($($text:tt)+) => { $crate::Error(format!($($text)+)) };
}

/// Returns an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($text:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error(format!($($text)+)));
        }
    };
}

pub(crate) use {ensure, error};

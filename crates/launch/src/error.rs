//! What can go wrong between a process and its launcher.

use std::{fmt, io};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A failure to learn from the launcher. It names the launcher, variable or address, and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    message: String,
    timeout: bool,
    rank: Option<u32>,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), timeout: false, rank: None }
    }

    pub(crate) fn timeout(message: impl Into<String>, rank: Option<u32>) -> Self {
        Self { message: message.into(), timeout: true, rank }
    }

    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Whether time ran out.
    pub fn is_timeout(&self) -> bool {
        self.timeout
    }

    /// The rank at fault, where that can be known.
    pub fn rank(&self) -> Option<u32> {
        self.rank
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::TimedOut => Self::timeout("no answer came in time", None),
            io::ErrorKind::UnexpectedEof => Self::new("the launcher closed the connection"),
            _ => Self::new(error.to_string()),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for tutti_sys::error::Error {
    fn from(error: Error) -> Self {
        use tutti_sys::error::{ErrorKind, Report};
        let kind = if error.is_timeout() { ErrorKind::Timeout } else { ErrorKind::Setting };
        Report { kind, rank: error.rank(), message: error.to_string() }.into()
    }
}

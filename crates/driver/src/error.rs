//! The crate's error.

use std::fmt;

/// The result of a call into CUDA.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What CUDA refused, and why.
#[derive(Clone, Debug)]
pub struct Error(pub(crate) String);

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// What the loader said, which `libloading` keeps as the error's source.
pub fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}

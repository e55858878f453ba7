//! Reads a launcher's variables, with errors that name them.

use std::ffi::OsString;
use std::path::Path;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::{Job, Route};

pub struct Environment<'a> {
    pub lookup: &'a dyn Fn(&str) -> Option<OsString>,
    /// The libpmix that the user has chosen.
    pub pmix_library: Option<&'a Path>,
}

impl<'a> Environment<'a> {
    /// This process's.
    pub fn own(pmix_library: Option<&'a Path>) -> Self {
        Self { lookup: &|name| std::env::var_os(name), pmix_library }
    }

    pub fn get(&self, name: &str) -> Option<OsString> {
        (self.lookup)(name).filter(|value| !value.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn text(&self, name: &str) -> Result<String> {
        let value = self.get(name).ok_or_else(|| Error::new(format!("{name} is not set")))?;
        value.into_string().map_err(|_| Error::new(format!("{name} is not UTF-8 text")))
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<T> {
        let text = self.text(name)?;
        text.trim().parse().map_err(|_| Error::new(format!("{name} is {text:?}, which is not a number in its range")))
    }

    /// Whether both variables hold the same number.
    pub fn agree(&self, one: &str, other: &str) -> bool {
        self.number::<u32>(one).is_ok_and(|number| self.number(other) == Ok(number))
    }

    pub(super) fn job(&self, launcher: &'static str, [rank_name, size_name]: [&str; 2], route: Route) -> Result<Job> {
        let rank = self.number(rank_name)?;
        let size = self.number(size_name)?;
        if rank >= size {
            return Err(Error::new(format!("{rank_name} is {rank}, but {size_name} is {size}")));
        }
        Ok(Job { launcher, rank, size, route })
    }
}

//! Reads `/sys` and `/proc` under some root. A file that is missing, unreadable or garbled leaves its fact unknown.

pub mod cgroup;
pub mod cpus;
pub mod nics;
pub mod nodes;
pub mod pci;

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::IdSet;

/// A directory that may not exist.
#[derive(Clone, Debug)]
pub struct Dir(pub PathBuf);

impl Dir {
    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        Self(self.0.join(path))
    }

    pub fn exists(&self) -> bool {
        self.0.is_dir()
    }

    /// Up to `bytes` of a file. A recorded tree may hold anything, so a pipe in it must not block.
    pub fn head(&self, name: &str, bytes: u64) -> Option<String> {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.0.join(name)).ok()?;
        let mut text = Vec::with_capacity(4096);
        file.take(bytes).read_to_end(&mut text).ok()?;
        // Some kernels end a list with a NUL after its newline.
        Some(String::from_utf8_lossy(&text).trim_matches(|it: char| it == '\0' || it.is_whitespace()).into())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.head(name, 1 << 20)
    }

    /// The kernel's -1 for "unknown" is no unsigned number, and so stays unknown.
    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn list(&self, name: &str) -> Option<IdSet> {
        IdSet::from_list(&self.text(name)?)
    }

    /// A set that newer kernels give as a `list`, and older ones only as a `mask`.
    pub fn set(&self, list: &str, mask: &str) -> Option<IdSet> {
        self.list(list).or_else(|| IdSet::from_mask(&self.text(mask)?))
    }

    /// The names of the entries, in order.
    pub fn names(&self) -> Vec<String> {
        let entries = self.0.read_dir().into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort_unstable();
        names
    }

    /// The numbers of the entries whose names are `prefix` and a number.
    pub fn numbered(&self, prefix: &str) -> IdSet {
        let numbers = self.names().into_iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok());
        numbers.filter(|&id| id < crate::ids::MAX_IDS).collect()
    }
}

/// The value in the first line that reads `name: value`.
pub fn field<'t>(text: &'t str, name: &str) -> Option<&'t str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name).map(|it| it.1.trim())
}

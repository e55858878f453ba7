//! Finds the shared libraries that this process and its ancestors have loaded.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{fs, iter, process};

/// Enough for a launcher that starts its ranks through a few wrappers.
const GENERATIONS: usize = 8;

/// This process's libraries whose file names start with `prefix`.
pub fn loaded(prefix: &str) -> BTreeSet<PathBuf> {
    mapped_by("self", prefix)
}

/// Such a library of this process, or else of the nearest ancestor that has one and may be inspected.
pub fn in_lineage(prefix: &str) -> Option<PathBuf> {
    let lineage = iter::successors(Some(process::id().to_string()), |process| {
        let status = read(process, "status");
        status.lines().find_map(|line| line.strip_prefix("PPid:")).map(|parent| parent.trim().to_owned())
    });
    lineage.take(GENERATIONS).find_map(|process| mapped_by(&process, prefix).pop_first())
}

fn mapped_by(process: &str, prefix: &str) -> BTreeSet<PathBuf> {
    let map = read(process, "maps");
    let paths = map.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    paths.filter(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with(prefix))).map(Into::into).collect()
}

fn read(process: &str, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{process}/{file}")).unwrap_or_default()).into_owned()
}

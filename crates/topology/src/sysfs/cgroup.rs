//! The limits that a process's control groups set.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};

use super::Dir;
use crate::IdSet;

/// The directories of the process's group for `controller` and of those above it, innermost first. A container may
/// have only the last, since its own group is then the root of the mount.
fn lineage(root: &Dir, controller: &str) -> Vec<Dir> {
    let groups = root.text("proc/self/cgroup").unwrap_or_default();
    let lines = || groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let has_it = |list: &str| list.split(',').any(|name| name == controller);
    // Version 2 has no names in its line, and has the controllers that no version 1 hierarchy has taken.
    let listed = lines().find(|(names, _)| has_it(names)).or_else(|| lines().find(|(names, _)| names.is_empty()));
    let old = || root.text("proc/self/cpuset").filter(|_| controller == "cpuset");
    let Some(group) = listed.map(|(_, group)| group.to_owned()).or_else(old) else { return Vec::new() };

    let usual = listed.map(|(names, _)| root.join("sys/fs/cgroup").join(names)).filter(Dir::exists);
    let mounted = || {
        let mounts = root.text("proc/mounts")?;
        let mount = |line: &str| match Vec::from_iter(line.split(' '))[..] {
            [_, at, "cgroup", options, ..] if has_it(options) => Some((1, at.to_owned())),
            [_, at, kind, ..] if kind == controller => Some((1, at.to_owned())),
            [_, at, "cgroup2", ..] => Some((2, at.to_owned())),
            _ => None,
        };
        Some(root.join(mounts.lines().filter_map(mount).min()?.1.trim_start_matches('/')))
    };
    let Some(mount) = usual.or_else(mounted) else { return Vec::new() };
    // A group outside the process's namespace is spelled with `..`, and cannot be read.
    let inside = |group: &&Path| group.components().all(|part| matches!(part, Component::Normal(_)));
    Path::new(group.trim_start_matches('/')).ancestors().filter(inside).map(|group| mount.join(group)).collect()
}

/// The CPUs and the memory nodes of the process's cpuset.
pub fn cpuset(root: &Dir) -> [Option<IdSet>; 2] {
    let groups = lineage(root, "cpuset");
    ["cpus", "mems"].map(|what| {
        // Version 2, version 1, and the cpuset filesystem.
        let names = [format!("cpuset.{what}.effective"), format!("cpuset.{what}"), what.into()];
        // A group inherits if the controller is off there, or its list is empty.
        groups.iter().find_map(|group| names.iter().filter_map(|name| group.list(name)).find(|set| !set.is_empty()))
    })
}

/// The CPUs' worth of time that the tightest of the process's groups allows, after a number that tells that group from
/// all others under the same kernel.
pub fn cpu_quota(root: &Dir) -> Option<(u64, f64)> {
    let limit = |group: &Dir| {
        // No limit is written `max` or `-1`, and neither parses.
        let (time, period): (u64, u64) = match group.text("cpu.max") {
            Some(both) => both.split_once(' ').and_then(|(time, period)| time.parse().ok().zip(period.parse().ok()))?,
            None => (group.number("cpu.cfs_quota_us")?, group.number("cpu.cfs_period_us")?),
        };
        // In containers, different groups have the same path.
        let inode = std::fs::metadata(&group.0).ok()?.ino();
        (period > 0).then(|| (inode, time as f64 / period as f64))
    };
    lineage(root, "cpu").iter().rev().filter_map(limit).min_by(|one, other| one.1.total_cmp(&other.1))
}

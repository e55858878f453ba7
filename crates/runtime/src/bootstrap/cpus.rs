//! How much processor this rank may use.

use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs that this thread may run on.
pub fn allowed() -> Vec<u16> {
    match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u16).collect(),
        // The kernel refuses when the machine has more CPUs than a set holds.
        Err(_) => (0..CpuSet::MAX_CPU as u16).collect(),
    }
}

/// The whole CPUs' worth of time that this process's control groups allow, if they set a limit.
pub fn quota() -> Option<u32> {
    quota_under(Path::new("/"))
}

fn quota_under(root: &Path) -> Option<u32> {
    let read = |path: &Path| std::fs::read_to_string(path).ok();
    let limit = |group: &Path| {
        let both = read(&group.join("cpu.max"))
            .or_else(|| Some(read(&group.join("cpu.cfs_quota_us"))? + &read(&group.join("cpu.cfs_period_us"))?))?;
        // No limit is written `max` or `-1`, and neither parses.
        let mut numbers = both.split_whitespace().map(|word| word.parse::<u64>().ok());
        Some(numbers.next()??.checked_div(numbers.next()??)?.max(1) as u32)
    };
    let groups = read(&root.join("proc/self/cgroup"))?;
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let mount = root.join("sys/fs/cgroup").join(controllers);
        Path::new(group).ancestors().filter_map(|group| limit(&mount.join(group))).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::quota_under;

    fn quota_of(files: &[(&str, &str)]) -> Option<u32> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        quota_under(root.path())
    }

    #[test]
    fn the_tightest_ancestor_limits() {
        let files = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/pod/cpu.max", "250000 100000\n"),
            ("sys/fs/cgroup/cpu.max", "800000 100000\n"),
        ];
        assert_eq!(quota_of(&files), Some(2));
        assert_eq!(quota_of(&files[..2]), None);
    }

    #[test]
    fn version_one_groups_limit_too() {
        let mut files = [
            ("proc/self/cgroup", "5:memory:/a\n4:cpu,cpuacct:/a\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"),
        ];
        assert_eq!(quota_of(&files), Some(1));
        files[2].1 = "-1\n";
        assert_eq!(quota_of(&files), None);
    }
}

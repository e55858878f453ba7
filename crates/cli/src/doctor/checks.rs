//! What is looked at, and the advice for each finding.

use std::collections::BTreeSet;

use rustix::process::{Resource, getrlimit};
use tutti_runtime::inspect::{self, ARENA_BYTES};
use tutti_settings::{Origin, Settings, SettingsError};

use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grade {
    Ok,
    /// Jobs run, but slower or less surely than they could.
    Warn,
    Fail,
}

impl Grade {
    pub fn word(self) -> &'static str {
        ["ok", "warn", "fail"][self as usize]
    }
}

pub struct Finding {
    pub name: &'static str,
    pub grade: Grade,
    pub found: String,
    pub remedy: Option<String>,
}

impl Finding {
    fn new(name: &'static str, found: impl Into<String>) -> Self {
        Self { name, grade: Grade::Ok, found: found.into(), remedy: None }
    }

    fn graded(self, grade: Grade, remedy: impl Into<String>) -> Self {
        Self { grade, remedy: (grade != Grade::Ok).then(|| remedy.into()), ..self }
    }
}

pub fn settings(loaded: &Result<Settings, SettingsError>) -> Finding {
    match loaded {
        Ok(settings) => {
            let changed = settings.list().iter().filter(|entry| !matches!(entry.origin, Origin::Default)).count();
            Finding::new("settings", format!("all are valid; {changed} set"))
        }
        Err(error) => Finding::new("settings", error.to_string()).graded(Grade::Fail, "correct or unset it"),
    }
}

pub fn limits(ranks: u64) -> [Finding; 3] {
    // `ulimit` counts sizes in KiB.
    let limit = |name, resource, flag: char, unit: u64, least: u64, ample: u64| {
        let mut limits = getrlimit(resource);
        if resource == Resource::Nofile {
            // A rank raises this soft limit itself.
            limits.current = limits.maximum;
        }
        let suffix = if unit > 1 { " KiB" } else { "" };
        let current = limits.current.unwrap_or(u64::MAX);
        let shown = limits.current.map_or("unlimited".into(), |current| format!("{}{suffix}", current / unit));
        let grade = [Grade::Ok, Grade::Warn, Grade::Fail][usize::from(current < ample) + usize::from(current < least)];
        let hard = limits.maximum.is_some_and(|maximum| maximum < ample);
        let how = if hard { ", after raising the hard limit, as with `docker run --ulimit`" } else { "" };
        Finding::new(name, format!("{shown}; each of {ranks} ranks needs {}{suffix}", least / unit))
            .graded(grade, format!("run `ulimit -{flag} {}`{how}", ample / unit))
    };
    // Rank 0 also holds a descriptor for every rank while the job starts.
    let descriptors = 20 + 3 * ranks;
    let arena = ARENA_BYTES as u64;
    [
        limit("descriptors", Resource::Nofile, 'n', 1, descriptors, (descriptors + 200).next_power_of_two()),
        limit("file size", Resource::Fsize, 'f', 1024, arena, arena),
        limit("address space", Resource::As, 'v', 1024, arena * ranks, arena * (ranks + 4)),
    ]
}

pub fn cpus(ranks: u64, allowed: u64, quota: Option<u32>) -> Finding {
    let limit = quota.map_or("no quota".into(), |quota| format!("a quota of {quota}"));
    let finding = Finding::new("CPUs", format!("{allowed} allowed, with {limit}, for {ranks} ranks"));
    let usable = quota.map_or(allowed, |quota| allowed.min(quota.into()));
    let more = if usable < allowed {
        format!("raise the quota, as with `docker run --cpus {ranks}`")
    } else {
        "allow more CPUs".into()
    };
    let grade = if ranks > usable { Grade::Warn } else { Grade::Ok };
    finding.graded(grade, format!("run at most {usable} ranks here, or {more}; ranks that share CPUs are much slower"))
}

/// `trial` is the outcome of a job of two processes, with its obstacle to single copy.
pub fn sharing(settings: &Settings, trial: Result<Option<String>>) -> Vec<Finding> {
    let obstacle = match trial {
        Ok(obstacle) => obstacle,
        Err(error) => {
            let remedy = "raise any limit named above, allow memfd_create and Unix sockets, and mount /proc";
            return vec![
                Finding::new("shared memory", format!("a job of two processes failed: {error}"))
                    .graded(Grade::Fail, remedy),
            ];
        }
    };
    let shared = Finding::new("shared memory", "two processes mapped each other; /dev/shm is not used");
    let grade = if settings.transports.shm { Grade::Ok } else { Grade::Warn };
    let copy = |found: &str| Finding::new("single copy", found);
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let single_copy = match obstacle {
        None if settings.single_copy => copy("process_vm_readv works"),
        None => copy("process_vm_readv works, but is turned off").graded(Grade::Warn, "unset TUTTI_SINGLE_COPY"),
        Some(obstacle) => {
            let way = match scope.trim() {
                "" | "0" => "allow that call, as with `docker run --cap-add SYS_PTRACE`",
                _ => "run `sysctl kernel.yama.ptrace_scope=0`, or give the ranks CAP_SYS_PTRACE",
            };
            copy(&obstacle).graded(Grade::Warn, format!("jobs work, but large messages are copied twice; {way}"))
        }
    };
    vec![shared.graded(grade, "add shm to TUTTI_TRANSPORTS, or ranks on this host use TCP"), single_copy]
}

pub fn interfaces(settings: &Settings) -> Finding {
    let finding = |found: String| Finding::new("interfaces", found);
    let (all, rails) = match inspect::interfaces().and_then(|all| Ok((all, inspect::rails(&settings.interfaces)?))) {
        Ok(both) => both,
        Err(error) => {
            return finding(error.to_string())
                .graded(Grade::Fail, "set TUTTI_INTERFACES to some of this host's, or unset it");
        }
    };
    let is_used = |ip| if rails.is_empty() { !std::net::IpAddr::is_loopback(ip) } else { rails.contains(ip) };
    let used = Vec::from_iter(all.iter().filter(|(_, ip)| is_used(ip)));
    let shown = Vec::from_iter(used.iter().map(|(name, ip)| format!("{name} ({ip})"))).join(", ");
    let names = BTreeSet::from_iter(used.iter().map(|(name, _)| name));
    match (rails.is_empty(), names.first()) {
        (true, None) => {
            finding("only loopback".into()).graded(Grade::Warn, "for jobs across hosts, give this host a network")
        }
        (true, Some(_)) if names.len() == 1 => finding(shown),
        (true, Some(first)) => finding(format!("{shown}; a rank takes the one by which it meets rank 0"))
            .graded(Grade::Warn, format!("name the fastest that all hosts share, as in TUTTI_INTERFACES={first}")),
        (false, _) if rails.iter().any(|ip| ip.is_loopback()) => finding(format!("TUTTI_INTERFACES gives {rails:?}"))
            .graded(Grade::Warn, "for jobs across hosts, name interfaces that are not loopback"),
        (false, _) => finding(format!("TUTTI_INTERFACES gives {shown}")),
    }
}

/// What libfabric has, and what a job across hosts would take.
pub fn fabric(settings: &Settings) -> [Finding; 2] {
    let has = match inspect::libfabric(settings) {
        Ok(library) => {
            let providers = library.providers.iter().map(|(name, nics)| format!("{name} ({})", nics.join(", ")));
            let providers = Some(Vec::from_iter(providers).join(", ")).filter(|all| !all.is_empty());
            format!("version {}, with {}", library.version, providers.unwrap_or("no provider".into()))
        }
        Err(error) => error.to_string(),
    };
    let between = |found: String| Finding::new("between hosts", found);
    let tcp = if settings.transports.tcp { "TCP" } else { "nothing" };
    let taken = match inspect::fabric_choice(settings) {
        Ok(Some(name)) => between(format!("libfabric's {name}")),
        Ok(None) if inspect::has_fabric_device(settings) => between(format!("{tcp}, although there is a fabric's NIC"))
            .graded(Grade::Warn, "TUTTI_TRANSPORTS=shm,ofi tries it through libfabric"),
        Ok(None) => between(format!("{tcp}; there is no fabric's NIC")),
        Err(error) => between(error.to_string())
            .graded(Grade::Fail, "correct the TUTTI_OFI settings, or set TUTTI_TRANSPORTS=shm,tcp"),
    };
    [Finding::new("libfabric", has), taken]
}

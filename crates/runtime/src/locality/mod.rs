//! The machine around a rank, as the settings say that it is described.

mod localities;

pub(crate) use localities::Localities;
use tutti_settings::{Level, Settings};
use tutti_sys::error::Result;
use tutti_topology::{Detector, Source};

/// Where the machine is described.
pub fn source(settings: &Settings) -> Source {
    Source::new(settings.sysroot.as_ref(), settings.topology_file.as_ref())
}

/// Reads all of the machine, and logs what was there but could not be used.
pub fn detect(settings: &Settings) -> Result<Detector> {
    let detector = Detector::new(&source(settings)).map_err(tutti_topology::Error::in_settings)?;
    detector.machine.warnings.iter().for_each(|it| settings.log(Level::Warn, format_args!("{it}")));
    Ok(detector)
}

/// The whole CPUs' worth of time that this process's control groups allow, if they set a limit.
pub fn cpu_quota() -> Option<u32> {
    cpu_quota_group().map(|(_, cpus)| (cpus as u32).max(1))
}

/// The control group that limits this process's time most, and to how many CPUs' worth.
pub(crate) fn cpu_quota_group() -> Option<(u64, f64)> {
    // A described machine does not change what this one grants.
    Source::new(None::<&str>, None::<&str>).cpu_quota_group()
}

/// The CPUs that this thread may run on.
pub fn allowed_cpus() -> Vec<u16> {
    tutti_topology::affinity::current().iter().map(|cpu| cpu as u16).collect()
}

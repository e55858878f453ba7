//! Looks at this host, and at the jobs on it, from outside.

mod processes;

pub use processes::{LocalProcesses, local_processes, whole_jobs};
use tutti_ofi::Offer;
use tutti_settings::Settings;
use tutti_sys::error::Result;
pub use tutti_sys::limits::ARENA_BYTES;
use tutti_transport::connect::rail::Rail;
pub use tutti_transport::connect::rail::interfaces;
use tutti_transport::ofi::choice;
pub use tutti_transport::ofi::choice::has_device as has_fabric_device;

pub use crate::health::process_block::Identity;
pub use crate::health::report::{Activity, ProcessReport, RankReport};
pub use crate::locality::{allowed_cpus, cpu_quota};
pub use crate::stragglers::Delays;
pub use crate::trace::summary::{CallTotals, JobSummary, summarise};

/// The addresses on which a rank with these `interfaces` would listen.
pub fn rails(interfaces: &[String]) -> Result<Vec<std::net::IpAddr>> {
    Ok(Rail::named(interfaces, false)?.iter().map(|rail| rail.ip).collect())
}

/// What libfabric can do on this host.
#[non_exhaustive]
pub struct Libfabric {
    /// Such as `1.17`.
    pub version: String,
    /// The providers that can carry a link, each with its NICs.
    pub providers: Vec<(String, Vec<String>)>,
}

/// Loads the libfabric that `settings` name, and asks it.
pub fn libfabric(settings: &Settings) -> Result<Libfabric> {
    let library = choice::library(settings)?;
    Ok(Libfabric { version: library.version(), providers: choice::providers(library)? })
}

/// Opens what a rank with these `settings` would open on a fabric, and names the provider and the NICs.
pub fn fabric_choice(settings: &Settings) -> Result<Option<String>> {
    let offers = choice::provider(settings)?;
    let mut rails = if offers.is_empty() { Vec::new() } else { Rail::named(&settings.interfaces, false)? };
    rails.extend(rails.is_empty().then(|| Rail::at(std::net::Ipv4Addr::LOCALHOST.into())));
    let offers = choice::nics(offers, settings, &rails, 0)?;
    choice::open(&offers, settings)?;
    // Without `interfaces`, the rail of software over IP is known only when ranks meet.
    let is_known = |first: &Offer| !first.is_over_ip || !settings.interfaces.is_empty();
    Ok(offers.first().map(|first| if is_known(first) { choice::name(&offers) } else { first.provider.clone() }))
}

//! Whether a rank uses libfabric, with which provider, and on which NICs.

use std::io;
use std::path::Path;

use tutti_ofi::{Endpoint, HARDWARE, Library, Offer};
use tutti_settings::Settings;
use tutti_sys::error::{Error, ErrorKind, Result};

use super::packet_io::LEAST_MESSAGE_BYTES;
use crate::connect::rail::{Rail, fastest};

/// The most endpoints times rails, whose addresses must fit one message at start-up.
const MOST_ENDPOINTS: usize = 256;

fn refusal(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Setting, cause.to_string())
}

/// Whether the settings ask for libfabric. No hardware provider has been tested, so libfabric is never chosen by
/// default.
pub fn is_forced(settings: &Settings) -> bool {
    settings.transports.ofi && (!settings.transports.tcp || settings.ofi_provider.is_some())
}

fn is_excluded(nic: &str, settings: &Settings) -> bool {
    settings.ofi_nics.is_empty() && settings.ofi_exclude.iter().any(|name| name == nic)
}

/// Whether this host has a fabric's NIC that it may use.
pub fn has_device(settings: &Settings) -> bool {
    let devices = tutti_ofi::devices(&Path::new(settings.sysroot.as_deref().unwrap_or("/")).join("sys"));
    devices.iter().any(|device| !is_excluded(device, settings))
}

pub fn library(settings: &Settings) -> Result<&'static Library> {
    Library::load(settings.ofi_library.as_deref())
        .map_err(|error| refusal(format!("{error}; install libfabric 1.17 or later, or name it in TUTTI_OFI_LIBRARY")))
}

/// The providers that can carry a link, each with its NICs.
pub fn providers(library: &'static Library) -> Result<Vec<(String, Vec<String>)>> {
    let mut providers = Vec::<(String, Vec<String>)>::new();
    for offer in library.offers(None, None).map_err(refusal)? {
        match providers.iter_mut().find(|(name, _)| name == offer.core()) {
            Some((_, nics)) => nics.extend((!nics.contains(&offer.nic)).then(|| offer.nic.clone())),
            None => providers.push((offer.core().into(), vec![offer.nic.clone()])),
        }
    }
    Ok(providers)
}

/// What a provider offers, one for each NIC. If several utility providers can be layered on it, this takes the one that
/// libfabric lists first.
fn offers_of(library: &'static Library, provider: &str) -> Result<Vec<Offer>> {
    // Libfabric reads `^name` as "every provider except this one".
    if provider.contains('^') {
        return Ok(Vec::new());
    }
    let mut offers = library.offers(Some(provider), None).map_err(refusal)?;
    // Libfabric's manual calls that layer unfinished, so it must be asked for by name.
    offers.retain(|offer| provider.contains("rxd") || !offer.provider.contains("rxd"));
    if let Some(unsound) = offers.iter().find(|offer| offer.is_unsound()) {
        return Err(refusal(format!(
            "the provider {} of libfabric {} can crash or hang when a rank is lost; name libfabric 1.18 or later in \
             TUTTI_OFI_LIBRARY, or set TUTTI_TRANSPORTS=shm,tcp",
            unsound.core(),
            library.version()
        )));
    }
    let best = offers.first().map(|offer| offer.provider.clone());
    offers.retain(|offer| Some(&offer.provider) == best.as_ref());
    Ok(offers)
}

/// The offers of the provider that the settings name, or else of the best for this host's hardware. There are none if
/// libfabric is not to be used, and then it has not been loaded.
pub fn provider(settings: &Settings) -> Result<Vec<Offer>> {
    if !is_forced(settings) {
        return Ok(Vec::new());
    }
    let library = library(settings)?;
    let candidates = match &settings.ofi_provider {
        Some(name) => vec![name.as_str()],
        None => HARDWARE.into_iter().chain(["tcp"]).collect(),
    };
    let mut excluded = Vec::new();
    for candidate in candidates {
        let mut offers = offers_of(library, candidate)?;
        let is_out = |it: &mut Offer| is_excluded(it.device(), settings) || is_excluded(&it.nic, settings);
        excluded.extend(offers.extract_if(.., |it| !it.is_over_ip && is_out(it)).map(|it| it.nic.clone()));
        if !offers.is_empty() {
            return Ok(offers);
        }
    }
    if !excluded.is_empty() {
        return Err(refusal(format!(
            "`ofi_exclude` leaves none of libfabric's NICs, which are {}",
            excluded.join(", ")
        )));
    }
    let wanted = match &settings.ofi_provider {
        Some(name) => format!("provider {name:?}, which TUTTI_OFI_PROVIDER names"),
        None => "provider for a fabric's NIC".into(),
    };
    let present = Vec::from_iter(providers(library)?.into_iter().map(|(name, _)| name)).join(", ");
    let present = if present.is_empty() { "none".into() } else { present };
    let hidden = std::env::var("FI_PROVIDER").map_or(String::new(), |only| format!(", since FI_PROVIDER is {only:?}"));
    Err(refusal(format!("libfabric {} has no {wanted}; on this host it has {present}{hidden}", library.version())))
}

/// The indices in `nics` of those that the settings name, or else of the nearest ones. `nearest` picks one from a list
/// of indices.
fn pick(nics: &[&str], settings: &Settings, nearest: impl Fn(&[usize]) -> Result<usize>) -> Result<Vec<usize>> {
    let all = || nics.join(", ");
    if !settings.ofi_nics.is_empty() {
        let index_of = |name: &String| {
            let unknown = || refusal(format!("TUTTI_OFI_NICS names {name:?}, but the provider has only {}", all()));
            nics.iter().position(|nic| nic == name).ok_or_else(unknown)
        };
        return settings.ofi_nics.iter().map(index_of).collect();
    }
    let rails = settings.ofi_rails as usize;
    let mut left = Vec::from_iter(0..nics.len());
    if rails > nics.len() {
        return Err(refusal(format!("TUTTI_OFI_RAILS is {rails}, but the provider has only {}", all())));
    }
    let mut take = |_| Ok(left.remove(if left.len() > 1 { nearest(&left)? } else { 0 }));
    let mut picked = (0..rails).map(&mut take).collect::<Result<Vec<_>>>()?;
    // So that where a rank takes all, the same rail is the same network on every host.
    picked.sort_unstable();
    Ok(picked)
}

/// The index of the nearest among the fastest `nics`, each a name in sysfs and perhaps a bus id.
fn best(nics: &[(&str, Option<&str>)], settings: &Settings, turn: usize) -> Result<usize> {
    let names = Vec::from_iter(nics.iter().map(|&(name, _)| name));
    let known = Vec::from_iter(names.iter().copied().chain(nics.iter().filter_map(|&(_, bus_id)| bus_id)));
    let source = tutti_topology::Source::new(settings.sysroot.as_ref(), settings.topology_file.as_ref());
    let machine = source.detect_nics(&known).map_err(tutti_topology::Error::in_settings)?;
    let fastest = fastest(&machine, names);
    let candidates = Vec::from_iter((0..nics.len()).filter(|&at| fastest.contains(&nics[at].0)));
    let names = Vec::from_iter(candidates.iter().map(|&at| nics[at].1.unwrap_or(nics[at].0)));
    Ok(candidates[machine.nearest_to_thread(&names, turn).unwrap_or(turn % candidates.len())])
}

/// An offer for each rail, out of a provider's `offers`. Software over IP takes the `rails` that TCP would, and
/// equally near NICs are taken in `turn`.
pub fn nics(offers: Vec<Offer>, settings: &Settings, rails: &[Rail], turn: usize) -> Result<Vec<Offer>> {
    let Some(first) = offers.first() else { return Ok(offers) };
    if first.is_over_ip {
        if settings.ofi_rails > 1 || !settings.ofi_nics.is_empty() {
            let provider = first.core();
            return Err(refusal(format!(
                "the provider {provider} takes its rails from TUTTI_INTERFACES; unset TUTTI_OFI_NICS and TUTTI_OFI_RAILS"
            )));
        }
        let at = |rail: &Rail| {
            let found = library(settings)?.offers(Some(&first.provider), Some(rail.ip)).map_err(refusal)?;
            let absent = || refusal(format!("libfabric's provider {} cannot use {}", first.provider, rail.ip));
            found.into_iter().find(|offer| offer.provider == first.provider).ok_or_else(absent)
        };
        return rails.iter().map(at).collect();
    }
    let nearest = |candidates: &[usize]| {
        let nics = Vec::from_iter(candidates.iter().map(|&at| (offers[at].device(), offers[at].bus_id.as_deref())));
        best(&nics, settings, turn * settings.ofi_rails as usize)
    };
    let picked = pick(&Vec::from_iter(offers.iter().map(|offer| &*offer.nic)), settings, nearest)?;
    picked.into_iter().map(|at| offers[at].try_clone().map_err(refusal)).collect()
}

/// The provider and the NICs of some `rails`.
pub fn name<'o>(rails: impl IntoIterator<Item = &'o Offer>) -> String {
    let (providers, nics): (Vec<_>, Vec<_>) = rails.into_iter().map(|offer| (&*offer.provider, &*offer.nic)).unzip();
    format!("{} on {}", providers[0], nics.join(" and "))
}

/// Opens a libfabric endpoint on each of `rails` for each worker. The `endpoints` setting is the number of workers.
pub fn open(rails: &[Offer], settings: &Settings) -> Result<Vec<Vec<Endpoint>>> {
    if rails.len() * settings.endpoints as usize > MOST_ENDPOINTS {
        return Err(refusal(format!("`endpoints` times the rails on a fabric may be at most {MOST_ENDPOINTS}")));
    }
    let endpoint = |offer: &Offer| {
        let fits = |endpoint: Endpoint| match endpoint.message_bytes {
            LEAST_MESSAGE_BYTES.. => Ok(endpoint),
            most => Err(io::Error::other(format!("its messages have at most {most} bytes, not {LEAST_MESSAGE_BYTES}"))),
        };
        Endpoint::open(offer, settings.ofi_strict).and_then(fits).map_err(|error| {
            Error::new(ErrorKind::System, format!("cannot use {} on {}: {error}", offer.provider, offer.nic))
        })
    };
    (0..settings.endpoints).map(|_| rails.iter().map(endpoint).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picked(pairs: &[(&str, &str)]) -> Result<Vec<usize>, String> {
        let mut settings = Settings::default();
        let distances = [30, 20, 10, 40];
        pairs.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
        let nearest =
            |candidates: &[usize]| Ok((0..candidates.len()).min_by_key(|&at| distances[candidates[at]]).unwrap());
        pick(&["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"], &settings, nearest).map_err(|error| error.to_string())
    }

    #[test]
    fn a_rank_takes_the_nearest_nics_unless_it_is_told_which() {
        assert_eq!(picked(&[]), Ok(vec![2]));
        assert_eq!(picked(&[("ofi_rails", "3")]), Ok(vec![0, 1, 2]));
        assert_eq!(picked(&[("ofi_rails", "3"), ("ofi_nics", "mlx5_3, mlx5_0")]), Ok(vec![3, 0]));
        for wrong in [("ofi_rails", "5"), ("ofi_nics", "mlx5_0,ib0")] {
            assert!(picked(&[wrong]).unwrap_err().ends_with("has only mlx5_0, mlx5_1, mlx5_2, mlx5_3"));
        }
    }

    #[test]
    fn slower_nics_and_those_that_are_down_get_no_turn() {
        let root = tempfile::tempdir().unwrap();
        let sys = root.path().join("sys");
        let mut settings = Settings::default();
        settings.sysroot = root.path().to_str().map(String::from);
        ["class/infiniband", "devices/system/cpu"].iter().for_each(|it| std::fs::create_dir_all(sys.join(it)).unwrap());
        std::fs::write(sys.join("devices/system/cpu/online"), "0-1\n").unwrap();
        let nics = [("mlx5_0", None), ("mlx5_1", Some("0000:00:01.0")), ("mlx5_2", None), ("mlx5_3", None)];
        let states = [(25, "4: ACTIVE"), (400, "4: ACTIVE"), (400, "1: DOWN"), (400, "4: ACTIVE")];
        for (at, ((name, _), (rate, state))) in nics.iter().zip(states).enumerate() {
            let device = format!("devices/pci0000:00/0000:00:0{at}.0/infiniband/{name}");
            let port = sys.join(&device).join("ports/1");
            std::fs::create_dir_all(&port).unwrap();
            std::fs::write(port.join("rate"), format!("{rate} Gb/sec (4X)\n")).unwrap();
            std::fs::write(port.join("state"), format!("{state}\n")).unwrap();
            std::os::unix::fs::symlink(format!("../../{device}"), sys.join("class/infiniband").join(name)).unwrap();
        }
        assert_eq!([0, 1, 2, 3].map(|turn| best(&nics, &settings, turn).unwrap()), [1, 3, 1, 3]);
        assert_eq!(best(&[nics[2], nics[0]], &settings, 0).unwrap(), 1);
    }
}

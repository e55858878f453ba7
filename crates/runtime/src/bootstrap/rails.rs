//! A rank's default rail: the NIC nearest to it, among those that are known to lead to the other hosts.
//!
//! The first rank of each host offers its NICs. If any host has a choice, each tries the networks that all hosts are on
//! against the next host. A NIC that fails is only passed over, since nobody asked for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tutti_settings::{Level, Settings};
use tutti_sys::error::Result;
use tutti_transport::connect::rail::{self, Rail, Subnet, fastest};

use super::messages::Table;
use super::session::{Session, decode};
use crate::locality::source;

/// More than any host has, and few enough for one message.
const MAX_NICS: usize = 64;
/// How long a trial waits for a silent network. It covers one lost packet, which TCP sends again after a second.
const TIME_LIMIT: Duration = Duration::from_millis(1500);

/// A host's listener on each of its NICs. Nothing is ever accepted there: the kernel's answer is proof enough.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Offer(Vec<(Subnet, SocketAddr)>);

/// An interface that has hardware beneath it.
struct Nic {
    name: String,
    ip: IpAddr,
    subnet: Subnet,
}

/// The NICs that might stand in for the address `met`. There are none if that is not on one itself, so that traffic
/// never leaves a tunnel, an overlay or the loopback.
fn nics(settings: &Settings, met: IpAddr) -> Result<Vec<Nic>> {
    if !settings.interfaces.is_empty() {
        return Ok(Vec::new());
    }
    let hardware = source(settings).hardware_interfaces();
    if hardware.is_empty() {
        return Ok(Vec::new());
    }
    let all = rail::subnets()?.into_iter().map(|(name, ip, subnet)| Nic { name, ip, subnet });
    let mut nics: Vec<_> =
        all.filter(|nic| nic.ip.is_ipv6() == met.is_ipv6() && hardware.contains(&nic.name)).collect();
    // One address for each, and by network, so that the ranks with one place on their hosts take the same network.
    nics.sort_by_key(|nic| (nic.ip != met, nic.ip));
    let mut seen = BTreeSet::new();
    nics.retain(|nic| seen.insert(nic.name.clone()));
    nics.truncate(if nics.first().is_some_and(|nic| nic.ip == met) { MAX_NICS } else { 0 });
    nics.sort_by_key(|nic| nic.ip);
    Ok(nics)
}

impl Session<'_> {
    /// The outer error ends the bootstrap. The inner one is this rank's own, for its next message to the root.
    pub(super) fn default_rail(&self, table: &Table, root_addresses: &[SocketAddr]) -> Result<Result<Rail>> {
        let Some(root) = table.root_ip else { return Ok(Ok(Rail::at(Ipv4Addr::LOCALHOST.into()))) };
        // All ranks go by the same address of the root's, whichever each met it at, and so end up on one network.
        let towards = if rail::is_own(root) { Some(root) } else { rail::source_towards(root).ok() };
        let any_other = || root_addresses.iter().find_map(|address| rail::source_towards(address.ip()).ok());
        let met = towards.or_else(any_other).unwrap_or(Ipv4Addr::LOCALHOST.into());

        let nics = nics(self.settings, met);
        let is_first = table.intra_node[0].0 == self.rank;
        let offered = nics.iter().flatten().filter(|_| is_first);
        let listening = offered.filter_map(|nic| Some((nic.subnet, rail::listen((nic.ip, 0).into()).ok()?)));
        let listeners: Vec<_> = listening.collect();
        let offer = Offer(listeners.iter().map(|&(subnet, (_, address))| (subnet, address)).collect());
        let answer = self.take_turn(nics.as_ref().map(|_| offer).map_err(Clone::clone))?;
        let next: Option<Offer> = answer.particular.first().map(|(_, next)| decode(next)).transpose()?;
        let (Some(next), mut nics) = (next, nics?) else { return Ok(Ok(Rail::at(met))) };

        let tried = if is_first { self.try_networks(&nics, &next) } else { Vec::new() };
        let sound: Vec<Subnet> = self.ask(Ok(tried))?;
        nics.retain(|nic| nic.ip == met || sound.contains(&nic.subnet));
        Ok(self.nearest(table, &nics).map(|nearest| nearest.unwrap_or(Rail::at(met))))
    }

    fn nearest(&self, table: &Table, nics: &[Nic]) -> Result<Option<Rail>> {
        let names: Vec<_> = nics.iter().map(|nic| nic.name.as_str()).collect();
        let machine = source(self.settings).detect_nics(&names).map_err(tutti_topology::Error::in_settings)?;
        if table.intra_node[0].0 == self.rank {
            machine.warnings.iter().for_each(|warning| self.settings.log(Level::Warn, format_args!("{warning}")));
        }
        let names = fastest(&machine, names);
        let Some(nearest) = machine.nearest_to_thread(&names, table.turn(self.rank)) else { return Ok(None) };
        let rank = self.rank;
        let name = names[nearest];
        self.settings.log(Level::Info, format_args!("rank {rank} takes {name}, the nearest of {}", names.join(", ")));
        Ok(nics.iter().find(|nic| nic.name == name).map(|nic| Rail::nearest(nic.ip, nic.subnet)))
    }

    /// The networks on which every call from this host's NICs to the next host's is answered.
    fn try_networks(&self, nics: &[Nic], Offer(next): &Offer) -> Vec<Subnet> {
        let mut calls = Vec::new();
        for subnet in BTreeSet::from_iter(next.iter().map(|&(subnet, _)| subnet)) {
            let ours = Vec::from_iter(nics.iter().filter(|nic| nic.subnet == subnet));
            let theirs = Vec::from_iter(next.iter().filter(|offered| offered.0 == subnet));
            let pairs = ours.iter().cycle().zip(theirs.iter().cycle()).take(ours.len().max(theirs.len()));
            calls.extend(pairs.map(|(nic, offered)| (*nic, offered.1, Rail::at(nic.ip).dial(offered.1))));
        }
        let deadline = Instant::now() + TIME_LIMIT.min(self.settings.start_limit() / 2);
        let mut verdicts = BTreeMap::new();
        for (Nic { name, subnet, .. }, to, call) in calls {
            let outcome = call.and_then(|socket| answered(&socket, deadline));
            *verdicts.entry(*subnet).or_insert(true) &= outcome.is_ok();
            if let Err(cause) = outcome {
                let rank = self.rank;
                let to = to.ip();
                let remedy = "so no rank takes that network unasked; TUTTI_INTERFACES saves the trial";
                self.settings
                    .log(Level::Warn, format_args!("rank {rank} cannot reach {to} by {name}: {cause}, {remedy}"));
            }
        }
        verdicts.into_iter().filter_map(|(subnet, is_sound)| is_sound.then_some(subnet)).collect()
    }
}

fn answered(socket: &Socket, deadline: Instant) -> std::io::Result<()> {
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).expect("it is short");
        match poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&left)) {
            Ok(0) => return Err(std::io::ErrorKind::TimedOut.into()),
            Ok(_) => return socket.take_error()?.map_or(Ok(()), Err),
            Err(rustix::io::Errno::INTR) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
}

/// The root's part. It takes each host's offer, and its site, which tells the hosts that are really one. The result is
/// what each host is to try, unless no host has a choice.
pub fn trials(hosts: &[(&Offer, u64)]) -> Option<Vec<Offer>> {
    let offers = || hosts.iter().map(|&(offer, _)| offer);
    let subnets = |offer: &Offer| BTreeSet::from_iter(offer.0.iter().map(|&(subnet, _)| subnet));
    let mut common = offers().map(subnets).reduce(|all, next| &all & &next)?;
    // A network on which two hosts have one address is each one's own, as the link to a management controller is.
    let mut owners = HashMap::new();
    for (offer, site) in hosts {
        for (subnet, address) in &offer.0 {
            if *owners.entry(address.ip()).or_insert(site) != site {
                common.remove(subnet);
            }
        }
    }
    let shared = |offer: &Offer| Offer(offer.0.iter().filter(|(subnet, _)| common.contains(subnet)).copied().collect());
    let mut trials: Vec<_> = offers().map(shared).collect();
    trials.rotate_left(1);
    (!common.is_empty() && offers().any(|offer| offer.0.len() > 1)).then_some(trials)
}

/// The networks that every host found sound.
pub fn agreed<'v>(verdicts: impl Iterator<Item = &'v Vec<Subnet>>) -> Vec<Subnet> {
    let all = verdicts.cloned().reduce(|all, next| all.into_iter().filter(|subnet| next.contains(subnet)).collect());
    all.unwrap_or_default()
}

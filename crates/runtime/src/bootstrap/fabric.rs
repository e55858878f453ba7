//! How the ranks of a job across hosts agree on libfabric. All use it, on the same terms, or none does.

use std::sync::{Arc, Once};
use std::time::Instant;
use tutti_sys::rank::WorldRank;

use serde::{Deserialize, Serialize};
use tutti_ofi::{Endpoint, LOCAL};
use tutti_plan::Rank;
use tutti_settings::{Level, Settings};
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_transport::connect::address::{AddressTable, RawAddresses};
use tutti_transport::connect::rail::Rail;
use tutti_transport::network::Network;
use tutti_transport::ofi::choice;

use super::session::{Session, garbled};
use super::{PROBING, neighbour};
use crate::remote::Job;

/// What a rank has opened.
#[derive(Serialize, Deserialize)]
pub struct Bid {
    /// What all ranks must share, in words.
    shared_config: String,
    /// By endpoint, then rail.
    addresses: Vec<Vec<u8>>,
}

/// Everybody's addresses, if the job is to use libfabric; or how the ranks' fabrics differ.
pub type Selection = Result<Option<RawAddresses>, String>;

/// Opens this rank's endpoints, by worker and then rail, if it should have any.
fn bid(settings: &Settings, rails: &[Rail], turn: usize) -> Result<(Bid, Vec<Vec<Endpoint>>)> {
    let offers = choice::nics(choice::provider(settings)?, settings, rails, turn)?;
    let Some(first) = offers.first() else {
        return Ok((Bid { shared_config: "no fabric".into(), addresses: Vec::new() }, Vec::new()));
    };
    let endpoints = choice::open(&offers, settings)?;
    let (protocol, version) = first.protocol;
    let shared_config = format!("{} (protocol {protocol}.{version}) on {} NICs", first.provider, offers.len());
    let addresses = endpoints.iter().flatten().map(Endpoint::address).collect::<std::io::Result<_>>();
    Ok((Bid { shared_config, addresses: addresses.to("name an endpoint")? }, endpoints))
}

/// For a job across hosts: says, once, that this host has a fabric that the job might use.
pub fn hint(settings: &Settings) {
    static HINTED: Once = Once::new();
    if settings.transports.ofi && !settings.encryption && !choice::is_forced(settings) && choice::has_device(settings) {
        let choices = "TUTTI_TRANSPORTS=shm,ofi tries it through libfabric, and shm,tcp silences this";
        HINTED
            .call_once(|| settings.log(Level::Warn, format_args!("the job uses TCP beside a fabric's NIC; {choices}")));
    }
}

/// A probe that has failed.
#[derive(Serialize, Deserialize)]
pub struct Silence {
    /// The rank that was asked.
    suspect: Rank,
    message: String,
}

impl Session<'_> {
    /// If the job is to use libfabric, adds everybody's addresses there to `table`, and returns this rank's endpoints.
    pub(super) fn open_fabric(
        &self,
        table: AddressTable,
        rails: &[Rail],
        turn: usize,
    ) -> Result<(AddressTable, Vec<Vec<Endpoint>>)> {
        let opened = bid(self.settings, rails, turn);
        let bid = opened.as_ref().map(|(bid, _)| bid).map_err(Error::clone);
        let selection = self.ask::<Selection>(bid)?;
        let (_, endpoints) = opened?;
        let differs = |how| Error::new(ErrorKind::Setting, format!("all ranks need the same fabric: {how}"));
        let Some(addresses) = selection.map_err(differs)? else { return Ok((table, endpoints)) };
        let rails = endpoints.first().ok_or_else(garbled)?.len();
        Ok((table.with_fabric(addresses, rails).ok_or_else(garbled)?, endpoints))
    }

    /// Has each rank ask two ranks on the next host through the fabric, and fails if any gets no answer. An error in
    /// `job` is this rank's own, which the root has yet to hear.
    pub(super) fn try_fabric(&self, job: &Result<Option<Arc<Job>>>) -> Result<()> {
        // So that a neighbour that is late does not seem silent.
        self.ask::<()>(job.as_ref().map(drop).map_err(Error::clone))?;
        let Ok(Some(job)) = job else { return Err(garbled()) };
        let Network { fabric: Some(fabric), table, .. } = &*job.network else { return Err(garbled()) };
        let rank = self.rank;
        let name = &fabric.name;
        let deadline = Instant::now() + self.probing_limit(PROBING);
        let is_moot = || self.is_moot();
        // The first mostly has the same NIC as this rank. The second shows whether other NICs can be reached too.
        let mut peers = Vec::from([0, 1].map(|offset| neighbour(table.hosts(), rank, offset)));
        peers.dedup();
        let own = match peers
            .into_iter()
            .find_map(|peer| Some((peer, fabric.probe(WorldRank(peer), deadline, is_moot).err()?)))
        {
            None => Ok(None),
            Some((_, error)) if error.kind() == LOCAL => {
                let message = format!("rank {rank} cannot use libfabric's {name}: {error}");
                Err(Error::blaming(rank, ErrorKind::System, message))
            }
            Some((peer, error)) => {
                let message =
                    format!("rank {rank} reaches rank {peer} over TCP, but not through libfabric's {name}: {error}");
                Ok(Some(Silence { suspect: peer, message }))
            }
        };
        let Some(Silence { suspect, message }) = self.ask(own)? else { return Ok(()) };
        let remedy = "all hosts need the same fabrics in the same order, or else TUTTI_TRANSPORTS=shm,tcp";
        Err(Error::blaming(suspect, ErrorKind::PeerLost, format!("{message}; {remedy}")))
    }
}

/// The one of the ranks' `silences` that best names the fault. A rank with a dead NIC gets no answer either, and so
/// suspects a sound one.
pub fn likeliest(mut silences: Vec<Option<Silence>>) -> Option<Silence> {
    let weight = |(rank, silence): (usize, &Option<Silence>)| {
        let suspect = silence.as_ref()?.suspect as usize;
        Some((suspect != rank, silences.get(suspect).is_none_or(Option::is_none), rank))
    };
    let (.., rank) = silences.iter().enumerate().filter_map(weight).min()?;
    silences.swap_remove(rank)
}

/// The root's answer to the ranks' `bids`.
pub fn selection(bids: &[Bid]) -> Selection {
    if let Some(rank) = bids.iter().position(|bid| bid.shared_config != bids[0].shared_config) {
        return Err(format!("rank 0 has {}, but rank {rank} has {}", bids[0].shared_config, bids[rank].shared_config));
    }
    Ok(RawAddresses::new(bids.iter().flat_map(|bid| &bid.addresses).map(Vec::as_slice)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_that_neither_answers_nor_is_answered_is_the_suspect() {
        let suspect = |suspects: [Option<Rank>; 4]| {
            let silences = suspects.map(|it| it.map(|suspect| Silence { suspect, message: String::new() }));
            likeliest(silences.into()).map(|silence| silence.suspect)
        };
        assert_eq!(suspect([None; 4]), None);
        assert_eq!(suspect([None, Some(2), None, None]), Some(2));
        assert_eq!(suspect([Some(1), None, None, Some(0)]), Some(0));
        assert_eq!(suspect([Some(1), Some(2), None, Some(3)]), Some(3));
    }

    #[test]
    fn a_fabric_is_used_only_if_all_ranks_have_the_same() {
        let open = |shared_config: &str| Bid { shared_config: shared_config.into(), addresses: vec![vec![7; 32]] };
        assert!(matches!(selection(&[open("efa"), open("efa")]), Ok(Some(_))));
        let refusal = selection(&[open("efa"), open("efa"), open("cxi")]).err();
        assert_eq!(refusal.as_deref(), Some("rank 0 has efa, but rank 2 has cxi"));
    }
}

//! How the ranks of a job across hosts agree on libfabric. All use it, on the same terms, or none does.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tutti_fabric::{LOCAL, Port};
use tutti_plan::Rank;
use tutti_settings::{Level, Settings};

use super::{Meeting, PROBING, garbled, neighbour};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::net::address::{AddressTable, RawAddresses};
use crate::net::fabric::choice;
use crate::net::network::Network;
use crate::net::rail::Rail;
use crate::process::socket::readable;

/// How long a neighbour has to answer on a fabric that nobody asked for. It covers a lost request for a route.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a rank has opened.
#[derive(Serialize, Deserialize)]
pub enum Bid {
    /// It has no reason to use a fabric.
    Nothing,
    /// It has a fabric's NIC, but cannot use it for this reason.
    Unable(String),
    /// What all ranks must share, in words, and its addresses by endpoint, then rail.
    Open { terms: String, addresses: Vec<Vec<u8>> },
}

/// Everybody's addresses; or else why a fabric that some rank has is not used, if any has one.
pub type Award = Result<RawAddresses, Option<String>>;

/// Opens this rank's ports, by endpoint and then rail, if it should have any. It fails only if it must have them.
fn bid(settings: &Settings, rails: &[Rail], turn: usize) -> Result<(Bid, Vec<Vec<Port>>)> {
    let open = || -> Result<_> {
        let offers = choice::nics(choice::provider(settings)?, settings, rails, turn)?;
        let Some(first) = offers.first() else { return Ok((Bid::Nothing, Vec::new())) };
        let (ports, (protocol, version)) = (choice::open(&offers, settings)?, first.protocol);
        let terms = format!("{} (protocol {protocol}.{version}) on {} NICs", first.provider, offers.len());
        let addresses = ports.iter().flatten().map(Port::address).collect::<std::io::Result<_>>();
        Ok((Bid::Open { terms, addresses: addresses.to("name an endpoint")? }, ports))
    };
    let is_forced = choice::is_forced(settings);
    open().or_else(|error| if is_forced { Err(error) } else { Ok((Bid::Unable(error.to_string()), Vec::new())) })
}

/// A probe that has failed.
#[derive(Serialize, Deserialize)]
pub struct Silence {
    /// The rank that was asked, or the one that could not ask.
    suspect: Rank,
    message: String,
}

impl Meeting<'_> {
    /// If the job is to use libfabric, adds everybody's addresses there to `table`, and returns this rank's ports.
    pub(super) fn open_fabric(
        &self,
        table: AddressTable,
        rails: &[Rail],
        turn: usize,
    ) -> Result<(AddressTable, Vec<Vec<Port>>)> {
        let opened = bid(self.settings, rails, turn);
        let own = opened.as_ref().map_or(0, |(_, ports)| ports.iter().flatten().count());
        let bid = opened.as_ref().map(|(bid, _)| bid).map_err(Error::clone);
        let (award, (_, ports)) = (self.ask::<Award>(bid, own * Port::ADDRESS_BYTES)?, opened?);
        match award {
            Ok(addresses) => {
                let rails = ports.first().ok_or_else(garbled)?.len();
                Ok((table.with_fabric(addresses, rails).ok_or_else(garbled)?, ports))
            }
            Err(Some(cause)) if choice::is_forced(self.settings) => {
                Err(Error::new(ErrorKind::Setting, format!("all ranks need the same fabric: {cause}")))
            }
            Err(cause) => {
                cause.inspect(|cause| self.warn_of_tcp(cause));
                Ok((table, Vec::new()))
            }
        }
    }

    /// Has each rank ask its neighbour through the fabric. If any gets no answer, all leave the fabric, or fail if they
    /// must have it. An error in `network` is this rank's own, which the root has yet to hear.
    pub(super) fn try_fabric(&self, network: &mut Result<Option<Network>>) -> Result<()> {
        // So that a neighbour that is late does not seem silent.
        self.ask::<()>(network.as_ref().map(drop).map_err(Error::clone), 0)?;
        let Ok(Some(Network { fabric: Some(fabric), table, .. })) = network else { return Err(garbled()) };
        let (rank, is_forced) = (self.rank, choice::is_forced(self.settings));
        let (peer, name) = (neighbour(table.hosts(), rank), &fabric.name);
        // The root speaks out of turn only to end the meeting.
        let is_moot = || readable([&self.wire], Instant::now()).is_ok_and(|ready| !ready.is_empty());
        let own = match fabric.probe(peer, self.probing_until(if is_forced { PROBING } else { PATIENCE }), is_moot) {
            Ok(()) => Ok(None),
            Err(error) if error.kind() == LOCAL => {
                let message = format!("rank {rank} cannot use libfabric's {name}: {error}");
                match is_forced {
                    true => Err(Error::blaming(rank, ErrorKind::System, message)),
                    false => Ok(Some(Silence { suspect: rank, message })),
                }
            }
            Err(error) => {
                let message =
                    format!("rank {rank} reaches rank {peer} over TCP, but not through libfabric's {name}: {error}");
                Ok(Some(Silence { suspect: peer, message }))
            }
        };
        let Some(Silence { suspect, message }) = self.ask(own, 0)? else { return Ok(()) };
        if is_forced {
            let remedy = "all hosts need the same fabrics in the same order, or else TUTTI_TRANSPORTS=shm,tcp";
            return Err(Error::blaming(suspect, ErrorKind::PeerLost, format!("{message}; {remedy}")));
        }
        self.warn_of_tcp(&message);
        network.iter_mut().flatten().for_each(|network| network.fabric = None);
        Ok(())
    }

    fn warn_of_tcp(&self, cause: &str) {
        if self.rank == 0 {
            let warning = format_args!("the job uses TCP, since {cause}; TUTTI_TRANSPORTS=shm,tcp silences this");
            self.settings.log(Level::Warn, warning);
        }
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
pub fn award(bids: &[Bid]) -> Award {
    let describe = |bid: &Bid| match bid {
        Bid::Nothing => "has no fabric".into(),
        Bid::Unable(cause) => format!("cannot use its fabric: {cause}"),
        Bid::Open { terms, .. } => format!("has {terms}"),
    };
    if let Some(rank) = bids.iter().position(|bid| matches!(bid, Bid::Unable(_))) {
        return Err(Some(format!("rank {rank} {}", describe(&bids[rank]))));
    }
    let first = bids.first().map(describe).unwrap_or_default();
    if let Some(rank) = bids.iter().position(|bid| describe(bid) != first) {
        return Err(Some(format!("rank 0 {first}, but rank {rank} {}", describe(&bids[rank]))));
    }
    let all = bids.iter().flat_map(|bid| if let Bid::Open { addresses, .. } = bid { &addresses[..] } else { &[] });
    RawAddresses::new(all.map(Vec::as_slice)).ok_or(None)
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
        let open = |terms: &str| Bid::Open { terms: terms.into(), addresses: vec![vec![7; 32]] };
        let refusal = |bids: &[Bid]| award(bids).err().expect("a refusal");
        assert!(award(&[open("efa"), open("efa")]).is_ok());
        assert_eq!(refusal(&[Bid::Nothing, Bid::Nothing]), None);
        assert_eq!(refusal(&[open("efa"), open("efa"), open("cxi")]).unwrap(), "rank 0 has efa, but rank 2 has cxi");
        assert_eq!(refusal(&[Bid::Nothing, open("efa")]).unwrap(), "rank 0 has no fabric, but rank 1 has efa");
        assert_eq!(refusal(&[open("efa"), Bid::Unable("why".into())]).unwrap(), "rank 1 cannot use its fabric: why");
    }
}

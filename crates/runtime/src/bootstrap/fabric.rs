//! How the ranks of a job across hosts agree on libfabric. All use it, on the same terms, or none does.

use serde::{Deserialize, Serialize};
use tutti_fabric::Port;
use tutti_settings::Settings;

use crate::error::{Context, Result};
use crate::net::address::RawAddresses;
use crate::net::fabric::choice;
use crate::net::rail::Rail;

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
pub fn bid(settings: &Settings, rails: &[Rail], turn: usize) -> Result<(Bid, Vec<Vec<Port>>)> {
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

//! Where every rank of a job listens.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tutti_sys::rank::WorldRank;

/// An IPv4 or IPv6 address and a port, in 18 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    ip: [u8; 16],
    port: u16,
}

/// An address of either family in 16 bytes.
pub fn pack(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

pub fn unpack(ip: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(ip).to_canonical()
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { ip: pack(address.ip()), port: address.port() }
    }
}

/// Addresses that only libfabric understands, each padded with zeros to the longest.
#[derive(Default, Serialize, Deserialize)]
pub struct RawAddresses {
    stride: usize,
    bytes: Box<[u8]>,
}

impl RawAddresses {
    /// Fails if there are none.
    pub fn new<'a>(addresses: impl Iterator<Item = &'a [u8]> + Clone) -> Option<Self> {
        let stride = addresses.clone().map(<[u8]>::len).max()?;
        let padded = |address: &'a [u8]| address.iter().copied().chain(std::iter::repeat(0)).take(stride);
        Some(Self { stride, bytes: addresses.flat_map(padded).collect() })
    }
}

/// One flat table for the job, shared by all communicators split from it. Its stride, rails times endpoints, is
/// fixed at start-up, so a rank pays only for what the job uses.
pub struct AddressTable {
    rails: usize,
    endpoints: usize,
    addresses: Box<[Address]>,
    hosts: Arc<[u32]>,
    /// On the fabric, if the job uses one: in the same order, for a number of rails of its own.
    fabric: RawAddresses,
    fabric_rails: usize,
}

impl AddressTable {
    /// `addresses` is by rank, then endpoint, then rail. Fails unless it has an entry for each of those.
    pub fn new(hosts: Vec<u32>, addresses: Vec<Address>, rails: usize, endpoints: usize) -> Option<Self> {
        let whole = addresses.len() == hosts.len() * rails * endpoints;
        let (fabric, fabric_rails) = Default::default();
        whole.then(|| Self { rails, endpoints, addresses: addresses.into(), hosts: hosts.into(), fabric, fabric_rails })
    }

    /// Adds the addresses on a fabric with that many `rails`. Fails unless there is one for each.
    pub fn with_fabric(self, fabric: RawAddresses, rails: usize) -> Option<Self> {
        let wanted = fabric.stride.checked_mul(self.hosts.len() * rails * self.endpoints);
        (Some(fabric.bytes.len()) == wanted).then_some(Self { fabric, fabric_rails: rails, ..self })
    }

    pub fn fabric_address(&self, rank: WorldRank, endpoint: usize, rail: usize) -> &[u8] {
        let RawAddresses { stride, bytes } = &self.fabric;
        &bytes[((rank.index() * self.endpoints + endpoint) * self.fabric_rails + rail) * stride..][..*stride]
    }

    pub fn address(&self, rank: WorldRank, endpoint: usize, rail: usize) -> SocketAddr {
        let Address { ip, port } = self.addresses[(rank.index() * self.endpoints + endpoint) * self.rails + rail];
        SocketAddr::new(unpack(ip), port)
    }

    /// A label for each rank; ranks with equal labels share memory.
    pub fn hosts(&self) -> &Arc<[u32]> {
        &self.hosts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(ranks: u32, rails: u8, endpoints: u16) -> AddressTable {
        let of_rank = |rank: u32| {
            (0..endpoints).flat_map(move |port| (0..rails).map(move |rail| address(rank, port, rail).into()))
        };
        AddressTable::new(
            (0..ranks).map(|rank| rank / 8).collect(),
            (0..ranks).flat_map(of_rank).collect(),
            rails.into(),
            endpoints.into(),
        )
        .unwrap()
    }

    fn address(rank: u32, port: u16, rail: u8) -> SocketAddr {
        let v4 = IpAddr::from((rank << 8 | u32::from(rail)).to_be_bytes());
        SocketAddr::new(if rail == 1 { IpAddr::from((u128::from(rank) << 64).to_be_bytes()) } else { v4 }, port)
    }

    #[test]
    fn a_million_peers_take_at_most_24_bytes_each() {
        let table = table(1_000_000, 1, 1);
        assert_eq!(table.address(WorldRank(999_999), 0, 0), address(999_999, 0, 0));
        let bytes = size_of_val(&table) + size_of_val(&*table.addresses) + size_of_val(&*table.hosts);
        eprintln!("{:.2} bytes a peer", bytes as f64 / 1e6);
        assert!(bytes <= 24_000_000);
    }

    #[test]
    fn a_fabric_adds_nothing_but_its_raw_addresses() {
        let raw = Vec::from_iter((0..1000 * 2 * 3).map(|entry| format!("port {entry}")));
        let with =
            |rails| table(1000, 1, 2).with_fabric(RawAddresses::new(raw.iter().map(String::as_bytes)).unwrap(), rails);
        let table = with(3).unwrap();
        assert_eq!(table.fabric_address(WorldRank(1), 1, 2), b"port 11\0\0");
        assert_eq!(table.fabric_address(WorldRank(999), 1, 0), b"port 5997");
        assert_eq!(table.fabric.bytes.len(), raw.len() * 9);
        assert!(with(2).is_none());
    }

    #[test]
    fn the_stride_is_whatever_the_job_has() {
        let table = table(3, 200, 70);
        for (rank, endpoint, rail) in [(0, 0, 0), (1, 69, 1), (2, 3, 199)] {
            assert_eq!(table.address(WorldRank(rank), endpoint.into(), rail.into()), address(rank, endpoint, rail));
        }
        assert!(AddressTable::new(vec![0, 1], vec![address(0, 0, 0).into()], 1, 1).is_none());
    }
}

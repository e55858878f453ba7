//! This host's network interfaces, and sockets on them.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use if_addrs::{IfAddr, Ifv4Addr, Ifv6Addr};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::fork::keep_from_children;
use tutti_topology::Topology;

use super::address::pack;

/// One path out of this host.
#[derive(Clone)]
pub struct Rail {
    pub ip: IpAddr,
    /// The interface that traffic must leave by, where routing alone might pick another rail's.
    device: Option<String>,
    /// Its network, if the rank took it as its nearest. Peers may have taken others, which are reached by their routes.
    subnet: Option<Subnet>,
}

/// The addresses that an interface reaches without a router.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subnet {
    first: u128,
    mask: u128,
}

impl Subnet {
    fn of(ip: IpAddr, prefix: u8) -> Self {
        let free = if ip.is_ipv4() { 32_u8 } else { 128 }.saturating_sub(prefix);
        let mask = u128::MAX.checked_shl(free.into()).unwrap_or(0);
        Self { first: u128::from_be_bytes(pack(ip)) & mask, mask }
    }

    fn has(self, ip: IpAddr) -> bool {
        u128::from_be_bytes(pack(ip)) & self.mask == self.first
    }
}

/// The addresses of the interfaces that are up, each with its interface's name and its network.
pub fn subnets() -> Result<Vec<(String, IpAddr, Subnet)>> {
    let all = if_addrs::get_if_addrs().to("list the network interfaces")?;
    let entry = |it: if_addrs::Interface| {
        let (IfAddr::V4(Ifv4Addr { prefixlen, .. }) | IfAddr::V6(Ifv6Addr { prefixlen, .. })) = it.addr;
        (it.name.clone(), it.ip(), Subnet::of(it.ip(), prefixlen))
    };
    Ok(all.into_iter().filter(|it| it.is_oper_up() && !it.is_link_local()).map(entry).collect())
}

/// The interfaces' names and addresses. Link-local addresses mean nothing on another host, so they are left out.
pub fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs().to("list the network interfaces")?;
    Ok(all
        .into_iter()
        .filter(|it| !(it.ip().is_ipv6() && it.is_link_local()))
        .map(|it| (it.name.clone(), it.ip()))
        .collect())
}

/// The addresses at which other hosts might reach this one, IPv4 first.
pub fn public_addresses() -> Result<Vec<IpAddr>> {
    let mut addresses: Vec<_> = interfaces()?.into_iter().map(|(_, ip)| ip).filter(|ip| !ip.is_loopback()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}

/// Whether `ip` is one of this host's.
pub fn is_own(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

/// The address from which this host would reach `ip`. Asking sends nothing.
pub fn source_towards(ip: IpAddr) -> io::Result<IpAddr> {
    let socket = Socket::new(Domain::for_address((ip, 1).into()), Type::DGRAM, None)?;
    socket.connect(&SocketAddr::new(ip, 1).into())?;
    Ok(UdpSocket::from(socket).local_addr()?.ip())
}

impl Rail {
    pub fn at(ip: IpAddr) -> Self {
        Self { ip, device: None, subnet: None }
    }

    /// The rail of a rank's nearest NIC.
    pub fn nearest(ip: IpAddr, subnet: Subnet) -> Self {
        Self { subnet: Some(subnet), ..Self::at(ip) }
    }

    pub fn is_nearest(&self) -> bool {
        self.subnet.is_some()
    }

    /// The rails of the `interfaces` setting: names, or addresses of this host. Of an interface's addresses it takes
    /// the first of the wanted family, if there is one.
    pub fn named(names: &[String], ipv6: bool) -> Result<Vec<Self>> {
        let known = if names.is_empty() { Vec::new() } else { interfaces()? };
        let rail = |name: &String| {
            if let Some(ip) = name.parse::<IpAddr>().ok().filter(|&ip| !ip.is_unspecified() && is_own(ip)) {
                return Ok(Self::at(ip));
            }
            let found = known.iter().filter(|(known, _)| known == name).min_by_key(|(_, ip)| ip.is_ipv6() != ipv6);
            found.map(|&(_, ip)| Self { device: (names.len() > 1).then(|| name.clone()), ..Self::at(ip) }).ok_or_else(
                || {
                    let known = known.iter().map(|(name, ip)| format!("{name} ({ip})")).collect::<Vec<_>>().join(", ");
                    Error::new(
                        ErrorKind::Setting,
                        format!("TUTTI_INTERFACES names {name:?}, but this host has only {known}"),
                    )
                },
            )
        };
        names.iter().map(rail).collect()
    }

    /// Starts to connect from this rail.
    pub fn dial(&self, to: SocketAddr) -> io::Result<Socket> {
        if self.ip.is_ipv6() != to.is_ipv6() {
            return Err(io::Error::other("one is IPv4 and the other IPv6"));
        }
        let socket = open(to)?;
        if self.subnet.is_some_and(|subnet| !subnet.has(to.ip())) {
            return connect(socket, to);
        }
        if let Some(device) = &self.device {
            socket.bind_device(Some(device.as_bytes()))?;
        }
        // The port is then chosen in `connect`, and can serve many peers; `bind` alone would reserve one for each.
        let (on, option): (libc::c_int, _) = (1, libc::IP_BIND_ADDRESS_NO_PORT);
        // SAFETY: the kernel reads one integer.
        if unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, option, (&raw const on).cast(), 4) } != 0 {
            // Emulators lack the option, which costs only ports.
            let error = io::Error::last_os_error();
            if error.raw_os_error() != Some(libc::ENOPROTOOPT) {
                return Err(error);
            }
        }
        socket.bind(&SocketAddr::new(self.ip, 0).into())?;
        connect(socket, to)
    }
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    keep_from_children(&socket);
    // Accepted sockets inherit this.
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

fn connect(socket: Socket, to: SocketAddr) -> io::Result<Socket> {
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Starts to connect by whatever route the kernel has.
pub fn dial(to: SocketAddr) -> io::Result<Socket> {
    connect(open(to)?, to)
}

/// Listens at `address`. IPv6's wildcard takes both families.
pub fn listen(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = open(address)?;
    // A fixed port is used again by the next communicator, while the last one's connections still linger.
    socket.set_reuse_address(address.port() != 0)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    let port = socket.local_addr()?.as_socket().map_or(0, |bound| bound.port());
    Ok((socket, SocketAddr::new(address.ip(), port)))
}

/// Drops the NICs that are known to be slower than another, or are not known to be as fast. Otherwise a management
/// port would get its share of the ranks.
pub fn fastest<'n>(machine: &Topology, mut names: Vec<&'n str>) -> Vec<&'n str> {
    let ports = |name: &str| Vec::from_iter(machine.nics_named(name).flat_map(|nic| &nic.ports).cloned());
    let mbit = |name: &str| ports(name).iter().filter(|port| port.name == name).filter_map(|port| port.mbit).max();
    let most = names.iter().filter_map(|name| mbit(name)).max();
    names.retain(|name| mbit(name) == most);
    names
}

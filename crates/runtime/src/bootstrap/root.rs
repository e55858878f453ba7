//! The bootstrap's root: a thread that hears every rank and answers them all.
//!
//! It runs in rank 0's process, or in whichever process made the unique id.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;
use tutti_plan::Rank;
use tutti_settings::Level;
use tutti_sys::error::{Context, Error, ErrorKind, Report, Result, list};
use tutti_sys::limits::descriptor_remedy;
use tutti_sys::poll::readable;
use tutti_sys::random;
use tutti_sys::thread::spawn;
use tutti_transport::connect::address::Address;
use tutti_transport::connect::handshake::Key;
use tutti_transport::connect::handshake_poller::{Event, HandshakePoller};

use super::messages::{Capabilities, GRACE, Hello, Oversubscription, PeerInfo, Table};
use super::rails::{self, Offer};
use super::wire::{SMALL, Wire};
use super::{MAX_RANKS, MAX_RANKS_A_HOST, fabric};
use crate::locality::Localities;

/// How long a root waits for its first rank, where an id may be made long before it is used.
pub const UNTIL_USED: Duration = Duration::from_secs(365 * 24 * 3600);

struct Client {
    wire: Wire,
    hello: Hello,
    peer_info: Result<PeerInfo, Report>,
}

impl Client {
    fn name(&self) -> String {
        let origin = self.wire.0.peer_addr().ok().and_then(|from| from.as_socket());
        format!(
            "rank {} ({})",
            self.hello.rank,
            origin.map_or("on the meeting's host".into(), |from| format!("at {}", from.ip().to_canonical()))
        )
    }
}

/// What gathering learns besides the clients.
struct Gathered {
    /// The shortest among the clients'.
    timeout: Duration,
    /// The last caller that had another key.
    refused: Option<SocketAddr>,
    /// Whether ranks on other hosts could have come.
    is_secret: bool,
}

/// For a bootstrap that no secret guards.
const ONLY_HERE: &str = "; without TUTTI_SECRET only this user's processes on this host can join";

/// A running root.
pub struct Root {
    thread: JoinHandle<()>,
    later: Sender<Arc<Socket>>,
}

impl Root {
    /// Has it take clients from `listener` too, from its next client on.
    pub fn add_listener(&self, listener: Arc<Socket>) {
        // A root that has all its clients needs none.
        let _ = self.later.send(listener);
    }

    /// Waits until it has answered everybody.
    pub fn join(self) {
        let _ = self.thread.join();
    }
}

/// Where the clients come in.
struct Entrance {
    handshake_poller: HandshakePoller<()>,
    key: Key,
    is_secret: bool,
    listeners: Vec<Arc<Socket>>,
    later: Receiver<Arc<Socket>>,
}

impl Entrance {
    fn listen(&mut self, listener: Arc<Socket>) -> Result<()> {
        self.listeners.push(listener.clone());
        self.handshake_poller.listen(listener, self.key, ()).map(drop).to("watch a socket")
    }

    /// Closes each listener that nobody else holds, so that the next bootstrap at the same place cannot reach this one.
    fn close(self) {
        drop(self.handshake_poller);
        for listener in self.listeners.into_iter().filter_map(Arc::into_inner) {
            // A forked child may have a copy.
            let _ = listener.shutdown(Shutdown::Both);
        }
    }
}

/// Starts the root. It stops listening before any rank is let go.
pub fn start(listeners: Vec<Arc<Socket>>, key: Key, is_secret: bool, time_limit: Duration) -> Result<Root> {
    let (sender, later) = channel();
    let handshake_poller = HandshakePoller::new().to("create an event queue")?;
    let mut entrance = Entrance { handshake_poller, key, is_secret, listeners: Vec::new(), later };
    listeners.into_iter().try_for_each(|listener| entrance.listen(listener))?;
    let thread = spawn("tutti-meeting", move || {
        let mut clients = Vec::new();
        let gathered = gather(&mut entrance, &mut clients, Instant::now() + time_limit);
        entrance.close();
        clients.sort_by_key(|client| client.hello.rank);
        if let Err(error) = gathered.and_then(|gathered| serve(&clients, &gathered)) {
            tell(&clients, |_| Err::<(), _>(error.report()), GRACE);
            // Until each has hung up: closing on a message that is still unread would reset the connection.
            let deadline = Instant::now() + GRACE;
            clients.iter().for_each(|client| while client.wire.receive::<()>(SMALL, deadline).is_ok() {});
        }
    })?;
    Ok(Root { thread, later: sender })
}

/// Takes clients until all have come, time is up, or something is wrong.
fn gather(entrance: &mut Entrance, clients: &mut Vec<Client>, mut deadline: Instant) -> Result<Gathered> {
    let mut proven = Vec::<Wire>::new();
    let mut ranks = HashSet::new();
    let mut expected = 1;
    let mut timeout = UNTIL_USED;
    let mut refused = None;
    // When the first rank came, and how long after that the next warning is due.
    let mut warning: Option<(Instant, Duration)> = None;
    while ranks.len() < expected && Instant::now() < deadline {
        while let Ok(listener) = entrance.later.try_recv() {
            entrance.listen(listener)?;
        }
        let handshake_poller = &mut entrance.handshake_poller;
        let is_secret = entrance.is_secret;
        if let Some((_, waited)) = warning.as_mut().filter(|(since, waited)| since.elapsed() >= *waited) {
            let missing = Vec::from_iter((0..expected as Rank).filter(|rank| !ranks.contains(rank)));
            let names = list(missing.iter().map(|rank| format!("rank {rank}")));
            let hint = if is_secret { "" } else { ONLY_HERE };
            Level::Warn
                .write(format_args!("start-up has waited {waited:?} for {names} to join; it goes on waiting{hint}"));
            *waited *= 2;
        }
        let watched = proven.iter().map(Wire::as_fd).chain([handshake_poller.as_fd()]);
        let revoke_notices =
            handshake_poller.next_expiry().into_iter().chain(warning.map(|(since, waited)| since + waited));
        let ready = readable(watched, revoke_notices.fold(deadline, Instant::min)).to("wait for ranks")?;
        for at in ready.into_iter().rev().filter(|&at| at < proven.len()).collect::<Vec<_>>() {
            // A rank that called at several addresses hangs up on all but one.
            let Ok(client) = hear(proven.swap_remove(at), deadline) else { continue };
            let first = clients.first().unwrap_or(&client);
            let is_wrong =
                !ranks.insert(client.hello.rank) || client.peer_info.is_err() || difference(first, &client).is_some();
            timeout = client.peer_info.as_ref().map_or(timeout, |peer_info| timeout.min(peer_info.timeout));
            deadline = deadline.min(Instant::now() + if is_wrong { GRACE.min(timeout) } else { timeout });
            expected = expected.max(MAX_RANKS.min(client.hello.size as usize));
            let first_warning = client.peer_info.as_ref().ok().and_then(|peer_info| peer_info.first_warning);
            warning = warning.or(first_warning.map(|waited| (Instant::now(), waited)));
            clients.push(client);
        }
        for event in handshake_poller.pump() {
            match event {
                Event::Called((), _, handshake) => proven.extend(handshake.answer(0).map(Wire)),
                Event::Jammed(error) => {
                    let message = format!(
                        "the meeting needs a descriptor for each of {expected} ranks: {error}{}",
                        descriptor_remedy()
                    );
                    return Err(Error::new(ErrorKind::System, message));
                }
                Event::Refused(from) => refused = Some(from),
                Event::Answered(..) => {}
            }
        }
    }
    Ok(Gathered { timeout, refused, is_secret: entrance.is_secret })
}

fn hear(wire: Wire, deadline: Instant) -> io::Result<Client> {
    let hello: Hello = wire.receive(SMALL, deadline)?;
    // Another version's peer info may not decode, but then its terms say why.
    let peer_info = wire.receive(SMALL, deadline).unwrap_or_else(|error| Err(lost(hello.rank, &error).report()));
    Ok(Client { wire, hello, peer_info })
}

fn lost(rank: Rank, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::TimedOut => {
            Error::blaming(rank, ErrorKind::Timeout, format!("rank {rank} stalled during start-up"))
        }
        _ => Error::blaming(rank, ErrorKind::PeerLost, format!("rank {rank} was lost during start-up: {error}")),
    }
}

fn difference(first: &Client, other: &Client) -> Option<Error> {
    let shared_config = |client: &Client| {
        client.hello.shared_config.clone().into_iter().chain([("world size".into(), client.hello.size.to_string())])
    };
    let ((name, ours), (_, theirs)) =
        shared_config(first).zip(shared_config(other)).find(|(ours, theirs)| ours != theirs)?;
    Some(disagreement(&name, (first, ours), (other, theirs)))
}

fn disagreement(name: &str, (first, ours): (&Client, String), (other, theirs): (&Client, String)) -> Error {
    let message =
        format!("all ranks need the same {name}, but {} has {ours} and {} has {theirs}", first.name(), other.name());
    Error::blaming(other.hello.rank, ErrorKind::Setting, message)
}

/// The peer infos of `clients`, who are in rank order, if they make up one whole job.
fn validate<'g>(
    clients: &'g [Client],
    Gathered { timeout, refused, is_secret }: &Gathered,
) -> Result<Vec<&'g PeerInfo>> {
    let Some(first) = clients.first() else { return Ok(Vec::new()) };
    if let Some(error) = clients.iter().find_map(|client| difference(first, client)) {
        return Err(error);
    }
    // One rank's error cuts the others' time short, so a stall may be no fault.
    let errors = clients.iter().filter_map(|client| client.peer_info.as_ref().err());
    errors.min_by_key(|error| error.kind == ErrorKind::Timeout).map_or(Ok(()), |error| Err(error.clone()))?;
    if let Some([one, other]) = clients.array_windows().find(|[a, b]| a.hello.rank == b.hello.rank) {
        let message =
            format!("both {} and {} joined; each needs its own rank, or TUTTI_RANK", one.name(), other.name());
        return Err(Error::blaming(one.hello.rank, ErrorKind::Usage, message));
    }
    let is_missing = |rank: &Rank| clients.binary_search_by_key(rank, |client| client.hello.rank).is_err();
    let missing: Vec<_> = (0..first.hello.size.min(MAX_RANKS as u32)).filter(is_missing).collect();
    if let Some(&rank) = missing.first() {
        let names = list(missing.iter().map(|rank| format!("rank {rank}")));
        let hint = refused.map_or(if *is_secret { "" } else { ONLY_HERE }.into(), |from| {
            format!("; a caller at {} had another TUTTI_SECRET", from.ip().to_canonical())
        });
        return Err(Error::blaming(rank, ErrorKind::Timeout, format!("{names} did not join within {timeout:?}{hint}")));
    }
    Ok(clients.iter().flat_map(|client| &client.peer_info).collect())
}

/// The CPUs' worth of time that ranks with these quotas have together, if all have one. Ranks in one control group
/// share its quota.
fn total_quota(quotas: impl Iterator<Item = Option<(u64, f64)>>) -> Option<f64> {
    Some(quotas.collect::<Option<BTreeMap<_, _>>>()?.values().sum())
}

fn oversubscription(peer_infos: &[&PeerInfo]) -> Oversubscription {
    let mut machines = BTreeMap::<u64, Vec<&PeerInfo>>::new();
    peer_infos.iter().for_each(|peer_info| machines.entry(peer_info.machine).or_default().push(peer_info));
    let oversubscription = |peer_infos: Vec<&PeerInfo>| {
        let cpus = peer_infos.iter().flat_map(|peer_info| &peer_info.cpus).collect::<HashSet<_>>().len() as u32;
        let quota = total_quota(peer_infos.iter().map(|peer_info| peer_info.quota));
        Oversubscription {
            cpus: quota.map_or(cpus, |quota| cpus.min(quota as u32)).max(1),
            ranks: peer_infos.len() as u32,
        }
    };
    let tighter = |a: &Oversubscription, b: &Oversubscription| {
        (u64::from(a.cpus) * u64::from(b.ranks)).cmp(&(u64::from(b.cpus) * u64::from(a.ranks)))
    };
    machines.into_values().map(oversubscription).min_by(tighter).unwrap_or(Oversubscription { cpus: 1, ranks: 1 })
}

/// The address at which most ranks reached the root, those from other hosts counting first.
fn root_ip(clients: &[Client]) -> Option<IpAddr> {
    let mut votes = BTreeMap::new();
    clients.iter().filter_map(|client| client.wire.route()).for_each(|route| *votes.entry(route).or_insert(0) += 1);
    votes.into_iter().max_by_key(|&((ip, crosses), count)| (crosses, count, ip.is_ipv4())).map(|((ip, _), _)| ip)
}

fn serve(clients: &[Client], gathered: &Gathered) -> Result<()> {
    let peer_infos = validate(clients, gathered)?;
    let timeout = gathered.timeout;
    let mut labels = HashMap::new();
    let mut hosts = Vec::new();
    let mut intra_node = Vec::<Vec<_>>::new();
    for (rank, peer_info) in (0..).zip(&peer_infos) {
        let label = *labels.entry(peer_info.host).or_insert(intra_node.len());
        intra_node.resize_with(labels.len(), Vec::new);
        intra_node[label].push((rank, peer_info.shm_handle));
        hosts.push(label as u32);
    }
    if let Some(crowd) = intra_node.iter().find(|ranks| ranks.len() > MAX_RANKS_A_HOST) {
        let message =
            format!("the host of rank {} has {} ranks, but may have {MAX_RANKS_A_HOST}", crowd[0].0, crowd.len());
        return Err(Error::new(ErrorKind::Usage, message));
    }
    let root_ip = root_ip(clients).filter(|_| peer_infos.iter().any(|peer_info| peer_info.site != peer_infos[0].site));
    let oversubscription = oversubscription(&peer_infos);
    let context_id = u64::from_ne_bytes(random()?);
    let localities: Localities = peer_infos.iter().map(|peer_info| peer_info.locality).collect();
    let table = |rank: usize| {
        let intra_node = intra_node[hosts[rank] as usize].clone();
        let localities = localities.clone();
        Table { hosts: hosts.clone(), intra_node, localities, oversubscription, context_id, root_ip }
    };
    tell(clients, |rank| Ok(table(rank)), timeout);

    if root_ip.is_some() {
        let firsts = || intra_node.iter().map(|ranks| ranks[0].0 as usize);
        let offers: Vec<Offer> = collect(clients, timeout)?;
        let trials = rails::trials(&Vec::from_iter(firsts().map(|rank| (&offers[rank], peer_infos[rank].site))));
        tell(clients, |rank| Ok(trials.as_ref().map(|trials| &trials[hosts[rank] as usize])), timeout);
        if trials.is_some() {
            let verdicts = collect(clients, timeout)?;
            let sound = rails::agreed(firsts().map(|rank| &verdicts[rank]));
            tell(clients, |_| Ok(&sound), timeout);
        }
    }
    if intra_node.len() > 1 {
        let addresses: Vec<Vec<Address>> = collect(clients, timeout)?;
        if let Some((client, odd)) = clients.iter().zip(&addresses).find(|(_, own)| own.len() != addresses[0].len()) {
            let name = "number of listeners, one for each endpoint on each of TUTTI_INTERFACES";
            return Err(disagreement(
                name,
                (&clients[0], addresses[0].len().to_string()),
                (client, odd.len().to_string()),
            ));
        }
        let addresses = addresses.concat();
        tell(clients, |_| Ok(&addresses), timeout);
        let selection = fabric::selection(&collect(clients, timeout)?);
        tell(clients, |_| Ok(&selection), timeout);
        if matches!(selection, Ok(Some(_))) {
            collect::<()>(clients, timeout)?;
            tell(clients, |_| Ok(()), timeout);
            let silence = fabric::likeliest(collect(clients, timeout)?);
            tell(clients, |_| Ok(&silence), timeout);
        }
    }
    let first =
        |all: Capabilities, next: Capabilities| Capabilities { obstacle: all.obstacle.or(next.obstacle), ..all };
    if let Some(capabilities) = collect(clients, timeout)?.into_iter().reduce(first) {
        tell(clients, |_| Ok(&capabilities), timeout);
    }
    Ok(())
}

/// A message from each client, or the first error that any has.
fn collect<T: DeserializeOwned>(clients: &[Client], timeout: Duration) -> Result<Vec<T>> {
    let deadline = Instant::now() + timeout + GRACE / 2;
    let mut said = BTreeMap::new();
    let mut silent = Vec::from_iter(clients);
    while let Some(first) = silent.first() {
        let ready = readable(silent.iter().map(|client| &client.wire), deadline).to("wait for ranks")?;
        if ready.is_empty() {
            return Err(lost(first.hello.rank, &io::ErrorKind::TimedOut.into()));
        }
        for Client { wire, hello, .. } in ready.into_iter().rev().map(|at| silent.swap_remove(at)) {
            said.insert(
                hello.rank,
                wire.receive::<Result<T, Report>>(SMALL + Capabilities::BYTES, deadline)
                    .map_err(|error| lost(hello.rank, &error))??,
            );
        }
    }
    Ok(said.into_values().collect())
}

fn tell<T: Serialize>(clients: &[Client], message: impl Fn(usize) -> Result<T, Report>, timeout: Duration) {
    let deadline = Instant::now() + timeout;
    for (at, client) in clients.iter().enumerate() {
        // A rank that has ended is noticed at the next exchange, or by the first call that needs it.
        let _ = client.wire.send(&message(at), deadline);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn the_quotas_of_different_control_groups_add_up() {
        let total = |quotas: &[_]| total_quota(quotas.iter().copied());
        assert_eq!(total(&[Some((1, 4.0)), Some((1, 4.0))]), Some(4.0));
        assert_eq!(total(&[Some((1, 4.0)), Some((2, 1.5)), Some((3, 1.5)), Some((1, 4.0))]), Some(7.0));
        assert_eq!(total(&[Some((1, 4.0)), None]), None);
    }

    #[test]
    fn a_ranks_own_error_is_told_rather_than_the_stall_of_one_that_it_hurried() {
        let client = |rank, error: Error| Client {
            wire: Wire(UnixStream::pair().unwrap().0.into()),
            hello: Hello { rank, size: 2, shared_config: Vec::new() },
            peer_info: Err(error.report()),
        };
        let own = Error::blaming(1, ErrorKind::Setting, "no such provider");
        let clients = [client(0, lost(0, &io::ErrorKind::TimedOut.into())), client(1, own)];
        let error = validate(&clients, &Gathered { timeout: GRACE, refused: None, is_secret: true }).err().unwrap();
        assert_eq!((error.rank(), error.kind()), (Some(1), ErrorKind::Setting));
    }
}

//! The bootstrap's root: a thread that hears every rank through the [tree](tutti_control::meeting), and answers them.
//!
//! It runs in rank 0's process, or in whichever process made the unique id.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;
use tutti_control::meeting::{self, Answer, Arrival, Gathering, Progress};
use tutti_plan::Rank;
use tutti_settings::Level;
use tutti_sys::error::{Error, ErrorKind, Report, Result, list};
use tutti_sys::random;
use tutti_sys::rank::WorldRank;
use tutti_sys::thread::spawn;
use tutti_transport::connect::address::Address;
use tutti_transport::connect::handshake::{Credentials, Key};

use super::messages::{Capabilities, Hello, Oversubscription, PeerInfo, Table, encode};
use super::rails::{self, Offer};
use super::tree::{Driver, Route};
use super::{MAX_RANKS, MAX_RANKS_A_HOST, fabric};

/// How long a root waits for its first rank, where an id may be made long before it is used.
pub const UNTIL_USED: Duration = Duration::from_secs(365 * 24 * 3600);

/// A rank that has come.
struct Client {
    rank: Rank,
    size: u32,
    hello: Hello,
    /// How it or its relay reached the root, if that was over TCP.
    route: Option<Route>,
}

impl Client {
    fn name(&self) -> String {
        let place = self.route.map_or("on the meeting's host".into(), |route| format!("at {}", route.other));
        format!("rank {} ({place})", self.rank)
    }
}

/// For a bootstrap that no secret guards.
const ONLY_HERE: &str = "; without TUTTI_SECRET only this user's processes on this host can join";

/// A running root.
pub struct Root {
    thread: JoinHandle<()>,
    later: Sender<Arc<Socket>>,
    failure: Arc<OnceLock<Report>>,
}

impl Root {
    /// Fails with the root's error, if it has ended with one. A rank that has not reached it by then never will.
    pub fn check(&self) -> Result<()> {
        self.failure.get().filter(|_| self.thread.is_finished()).map_or(Ok(()), |report| Err(report.clone().into()))
    }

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

/// Starts the root. It stops listening before any rank is let go.
pub fn start(listeners: Vec<Arc<Socket>>, key: Key, is_secret: bool, time_limit: Duration) -> Result<Root> {
    let (sender, later) = channel();
    let mut driver = Driver::new(Credentials { key, encrypts: false })?;
    listeners.into_iter().try_for_each(|listener| driver.listen(listener))?;
    let machine = meeting::Root::new(time_limit, MAX_RANKS);
    let mut rounds = Rounds { driver, machine, later, is_secret, timeout: Duration::ZERO };
    let failure = Arc::<OnceLock<Report>>::default();
    let kept = failure.clone();
    let thread = spawn("tutti-meeting", move || {
        if let Err(error) = serve(&mut rounds) {
            rounds.machine.fail(kept.get_or_init(|| error.report()));
        }
        rounds.driver.finish(&mut rounds.machine, rounds.timeout);
    })?;
    Ok(Root { thread, later: sender, failure })
}

/// The top of the tree, as a sequence of calls that wait.
struct Rounds {
    driver: Driver,
    machine: meeting::Root,
    later: Receiver<Arc<Socket>>,
    /// Whether ranks on other hosts can come.
    is_secret: bool,
    /// The shortest among the ranks'.
    timeout: Duration,
}

impl Rounds {
    /// Waits for the end of a round.
    fn next(&mut self) -> Result<Progress> {
        let mut wake = Some(Duration::ZERO);
        loop {
            match self.machine.progress() {
                Some(Progress::Warning(missing, waited)) => {
                    let names = list(missing.iter().map(|rank| format!("rank {rank}")));
                    let hint = self.hint();
                    Level::Warn.write(format_args!(
                        "start-up has waited {waited:?} for {names} to join; it goes on waiting{hint}"
                    ));
                }
                Some(progress) => return Ok(progress),
                None => wake = self.driver.step(&mut self.machine, wake)?,
            }
            while let Ok(listener) = self.later.try_recv() {
                self.driver.listen(listener)?;
            }
        }
    }

    /// Why ranks may be missing.
    fn hint(&self) -> String {
        match self.driver.refused {
            Some(from) => format!("; a caller at {} had another TUTTI_SECRET", from.ip().to_canonical()),
            None if self.is_secret => String::new(),
            None => ONLY_HERE.into(),
        }
    }

    /// The first round. Returns the ranks in order, if they make up one whole job.
    fn gather(&mut self) -> Result<Vec<Client>> {
        let Progress::Gathered(Gathering { arrivals, timeout, loss }) = self.next()? else {
            unreachable!("the first round is the gathering")
        };
        self.timeout = timeout;
        let client = |Arrival { rank, size, part, via, .. }| {
            let route = via.and_then(|link| self.driver.routes.get(&link).copied());
            Ok(Client { rank, size, hello: read(rank, &part)?, route })
        };
        let clients = arrivals.into_iter().map(client).collect::<Result<Vec<_>>>()?;
        validate(&clients, loss)?;
        let is_missing = |rank: &Rank| clients.binary_search_by_key(rank, |client| client.rank).is_err();
        let size = clients.first().map_or(1, |first| first.size.min(MAX_RANKS as u32));
        let missing = Vec::from_iter((0..size).filter(is_missing));
        let Some(&rank) = missing.first() else { return Ok(clients) };
        let names = list(missing.iter().map(|rank| format!("rank {rank}")));
        Err(Error::blaming(rank, ErrorKind::Timeout, format!("{names} did not join within {timeout:?}{}", self.hint())))
    }

    /// A part from each rank, or the first error that any has.
    fn collect<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        let Progress::Collected(parts) = self.next()? else { unreachable!("there is one gathering") };
        (0..).zip(parts?).map(|(rank, part)| read(rank, &part)).collect()
    }

    /// Gives all ranks `common`, and some of them something `particular` too.
    fn tell_apart(&mut self, common: &impl Serialize, particular: Vec<(Vec<Rank>, Vec<u8>)>) {
        let answer = Answer { common: encode(common).into(), particular, next_round: Some(self.timeout) };
        self.machine.answer(answer, self.driver.now());
    }

    fn tell(&mut self, common: &impl Serialize) {
        self.tell_apart(common, Vec::new());
    }

    fn tell_last(&mut self, common: &impl Serialize) {
        let answer = Answer { common: encode(common).into(), particular: Vec::new(), next_round: None };
        self.machine.answer(answer, self.driver.now());
    }
}

fn read<T: DeserializeOwned>(rank: Rank, part: &[u8]) -> Result<T> {
    let unreadable = |_| format!("rank {rank} cannot be understood; all ranks need the same version of Tutti");
    postcard::from_bytes(part).map_err(|error| Error::blaming(rank, ErrorKind::Setting, unreadable(error)))
}

fn difference(first: &Client, other: &Client) -> Option<Error> {
    if (first.size, &first.hello.shared_config) == (other.size, &other.hello.shared_config) {
        return None;
    }
    let shared_config = |client: &Client| {
        client.hello.shared_config.clone().into_iter().chain([("world size".into(), client.size.to_string())])
    };
    let ((name, ours), (_, theirs)) =
        shared_config(first).zip(shared_config(other)).find(|(ours, theirs)| ours != theirs)?;
    Some(disagreement(&name, (first, ours), (other, theirs)))
}

fn disagreement(name: &str, (first, ours): (&Client, String), (other, theirs): (&Client, String)) -> Error {
    let message =
        format!("all ranks need the same {name}, but {} has {ours} and {} has {theirs}", first.name(), other.name());
    Error::blaming(other.rank, ErrorKind::Setting, message)
}

/// The first thing that is wrong among the `clients`, who are in rank order. One of them may have been lost.
fn validate(clients: &[Client], loss: Option<Report>) -> Result<()> {
    if let Some(error) = clients.iter().find_map(|client| difference(&clients[0], client)) {
        return Err(error);
    }
    if let Some(error) = clients.iter().find_map(|client| client.hello.peer_info.as_ref().err()) {
        return Err(error.clone().into());
    }
    if let Some([one, other]) = clients.array_windows().find(|[a, b]| a.rank == b.rank) {
        let message =
            format!("both {} and {} joined; each needs its own rank, or TUTTI_RANK", one.name(), other.name());
        return Err(Error::blaming(one.rank, ErrorKind::Usage, message));
    }
    loss.map_or(Ok(()), |loss| Err(loss.into()))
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
    for Route { own, other } in clients.iter().filter_map(|client| client.route) {
        *votes.entry((own, own != other && !own.is_loopback())).or_insert(0) += 1;
    }
    votes.into_iter().max_by_key(|&((ip, crosses), count)| (crosses, count, ip.is_ipv4())).map(|((ip, _), _)| ip)
}

/// Each rank's number in a running job, if they are all different ranks of the same one.
fn world_ranks(peer_infos: &[&PeerInfo]) -> Option<Vec<WorldRank>> {
    let (job, _) = peer_infos[0].member_of?;
    let mut seen = HashSet::new();
    let world_rank = |(theirs, world_rank)| (theirs == job && seen.insert(world_rank)).then_some(world_rank);
    peer_infos
        .iter()
        .map(|peer_info| peer_info.member_of)
        .collect::<Option<Vec<_>>>()?
        .into_iter()
        .map(world_rank)
        .collect()
}

fn serve(rounds: &mut Rounds) -> Result<()> {
    let clients = &rounds.gather()?;
    let peer_infos = Vec::from_iter(clients.iter().flat_map(|client| &client.hello.peer_info));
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
    let table = Table {
        hosts,
        intra_node: Vec::new(),
        localities: peer_infos.iter().map(|peer_info| peer_info.locality).collect(),
        oversubscription: oversubscription(&peer_infos),
        context_id: u64::from_ne_bytes(random()?),
        root_ip: root_ip(clients).filter(|_| peer_infos.iter().any(|peer_info| peer_info.site != peer_infos[0].site)),
        world_ranks: world_ranks(&peer_infos).filter(|_| intra_node.len() > 1),
    };
    let ranks_by_host =
        Vec::from_iter(intra_node.iter().map(|host| Vec::from_iter(host.iter().map(|&(rank, _)| rank))));
    rounds.tell_apart(&table, ranks_by_host.iter().cloned().zip(intra_node.iter().map(encode)).collect());

    if intra_node.len() > 1 && table.world_ranks.is_none() {
        if table.root_ip.is_some() {
            agree_on_rails(rounds, &peer_infos, ranks_by_host)?;
        }
        share_addresses(rounds, clients)?;
    }
    let first =
        |all: Capabilities, next: Capabilities| Capabilities { obstacle: all.obstacle.or(next.obstacle), ..all };
    let capabilities = rounds.collect()?.into_iter().reduce(first).expect("a job has ranks");
    rounds.tell_last(&capabilities);
    Ok(())
}

fn agree_on_rails(rounds: &mut Rounds, peer_infos: &[&PeerInfo], ranks_by_host: Vec<Vec<Rank>>) -> Result<()> {
    let firsts = Vec::from_iter(ranks_by_host.iter().map(|ranks| ranks[0] as usize));
    let offers: Vec<Offer> = rounds.collect()?;
    let trials = rails::trials(&Vec::from_iter(firsts.iter().map(|&rank| (&offers[rank], peer_infos[rank].site))));
    rounds.tell_apart(&(), ranks_by_host.into_iter().zip(trials.iter().flatten().map(encode)).collect());
    if trials.is_some() {
        let verdicts = rounds.collect()?;
        rounds.tell(&rails::agreed(firsts.iter().map(|&rank| &verdicts[rank])));
    }
    Ok(())
}

/// Gives every rank all addresses: those of the listeners, and those on a fabric.
fn share_addresses(rounds: &mut Rounds, clients: &[Client]) -> Result<()> {
    let addresses: Vec<Vec<Address>> = rounds.collect()?;
    if let Some((client, odd)) = clients.iter().zip(&addresses).find(|(_, own)| own.len() != addresses[0].len()) {
        let name = "number of listeners, one for each endpoint on each of TUTTI_INTERFACES";
        return Err(disagreement(name, (&clients[0], addresses[0].len().to_string()), (client, odd.len().to_string())));
    }
    rounds.tell(&addresses.concat());
    let selection = fabric::selection(&rounds.collect()?);
    rounds.tell(&selection);
    if matches!(selection, Ok(Some(_))) {
        rounds.collect::<()>()?;
        rounds.tell(&());
        let silence = fabric::likeliest(rounds.collect()?);
        rounds.tell(&silence);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quotas_of_different_control_groups_add_up() {
        let total = |quotas: &[_]| total_quota(quotas.iter().copied());
        assert_eq!(total(&[Some((1, 4.0)), Some((1, 4.0))]), Some(4.0));
        assert_eq!(total(&[Some((1, 4.0)), Some((2, 1.5)), Some((3, 1.5)), Some((1, 4.0))]), Some(7.0));
        assert_eq!(total(&[Some((1, 4.0)), None]), None);
    }
}

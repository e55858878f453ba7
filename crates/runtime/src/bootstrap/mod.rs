//! Start-up: from a rendezvous point to a group whose members on this host are mapped, and whose others have addresses.

mod environment;
mod fabric;
mod id;
mod log;
mod messages;
mod rails;
mod relay;
mod rendezvous_point;
mod root;
mod session;
mod tree;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use environment::Membership;
pub use environment::warn_of_open_store;
pub use id::UniqueId;
pub(crate) use messages::Oversubscription;
use messages::{Capabilities, PeerInfo, ShmHandle, Table};
use rendezvous_point::RendezvousPoint;
use session::{Session, decode, garbled};
use socket2::Socket;
use tutti_control::Keepalive;
use tutti_ofi::Endpoint;
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::hash::digest;
use tutti_sys::random;
use tutti_sys::rank::{RankMap, WorldRank};
use tutti_transport::connect::address::{Address, AddressTable};
use tutti_transport::connect::handshake::Credentials;
use tutti_transport::connect::listeners::Listeners;
use tutti_transport::connect::rail::Rail;
use tutti_transport::context::ProcessContext;
use tutti_transport::network::Network;
use tutti_transport::ofi::{Fabric, choice};
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;

use crate::group::{Group, Lineage, Origin};
use crate::remote::{Job, RemoteMembers};
use crate::{export, locality, tables, trace};

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1 << 20;
/// The most ranks that share one host's memory.
pub const MAX_RANKS_A_HOST: usize = 4096;
/// The most listeners a rank, which is rails times endpoints.
const MAX_LISTENERS: usize = 1 << 14;
/// How long a neighbour has to answer on a network that the job cannot do without.
const PROBING: Duration = Duration::from_secs(60);

/// A rank that has met its job.
pub struct Joined {
    pub group: Group,
    pub oversubscription: Oversubscription,
    /// Whether some ranks could reach the root only over TCP.
    pub is_spread: bool,
    /// Rank 0's.
    pub tuning: tables::Tuning,
}

/// Joins the ranks that share `id`, of which there are several. If each gives a `relative` from one job, the new group
/// shares that job's listeners, address table and failure detector.
pub fn join(id: &UniqueId, rank: Rank, size: u32, settings: &Settings, relative: Option<&Group>) -> Result<Joined> {
    id.check_secret(rank, settings)?;
    let rendezvous_point = id.rendezvous_point(settings);
    let session = rendezvous_point.enter(
        rank,
        size,
        settings,
        settings.silence_limit().min(settings.start_limit()),
        || Ok(()),
    )?;
    let joined = session.attend(&rendezvous_point, Ok(()), relative);
    // If the root is here, this process must not end before it has answered everybody.
    let host = id::roots().remove(&id.token);
    host.into_iter().for_each(|host| host.root.join());
    joined
}

/// Joins at a rendezvous point that rank 0 opens, with the listener for other hosts that `listen` gives it.
fn meet(
    rendezvous_point: &RendezvousPoint,
    rank: Rank,
    size: u32,
    settings: &Settings,
    mut listen: Option<impl FnMut() -> Result<Option<Arc<Socket>>>>,
) -> Result<Joined> {
    // Without its port the root still runs, to tell the ranks on this host why the job ends. A second rank 0 finds the
    // place taken, enters like any other, and is told that it is one too many.
    let mut root = None;
    let mut listening = Ok(());
    let session = rendezvous_point.enter(rank, size, settings, settings.start_limit(), || {
        if let (Some(listen), None) = (&mut listen, &root) {
            root = rendezvous_point.open(settings.start_limit(), || {
                listen().unwrap_or_else(|error| {
                    listening = Err(error);
                    None
                })
            })?;
        }
        root.as_ref().map_or(Ok(()), root::Root::check)
    })?;
    let joined = session.attend(rendezvous_point, listening, None);
    root.into_iter().for_each(root::Root::join);
    joined
}

/// What must be equal on all ranks, because it decides the layout of shared memory, the links or the algorithms.
fn shared_config(settings: &Settings) -> Vec<(String, String)> {
    let own = [
        ("transports", settings.transports.to_string()),
        ("encryption", settings.encryption.to_string()),
        ("endpoints", settings.endpoints.to_string()),
        ("ofi_provider", settings.ofi_provider.as_deref().map_or("none".into(), str::to_lowercase)),
        ("ofi_strict", settings.ofi_strict.to_string()),
    ];
    let named =
        settings.shared_config().into_iter().chain(own).map(|(name, value)| (format!("`{name}` setting"), value));
    [("version of Tutti".into(), env!("CARGO_PKG_VERSION").into())].into_iter().chain(named).collect()
}

/// Refuses settings under which not all that crosses hosts would be encrypted, or by a key that others may know.
pub fn check_encryption(settings: &Settings) -> Result<()> {
    let cause = match &settings.secret {
        _ if !settings.encryption => return Ok(()),
        None => "needs TUTTI_SECRET, since a launcher's token may have travelled in the clear",
        Some(_) if choice::is_forced(settings) => "works only over TCP, but the settings ask for libfabric",
        Some(_) => return Ok(()),
    };
    Err(Error::new(ErrorKind::Setting, format!("TUTTI_ENCRYPTION {cause}")))
}

/// What a rank has opened for a job that spans hosts.
struct Listening {
    listeners: Arc<Listeners>,
    addresses: AddressTable,
    /// On a fabric, by worker and then rail.
    endpoints: Vec<Vec<Endpoint>>,
}

impl Session<'_> {
    fn attend(self, rendezvous_point: &RendezvousPoint, ready: Result<()>, relative: Option<&Group>) -> Result<Joined> {
        let rank = self.rank;
        let settings = self.settings;
        let can_be_shared = |group: &&Group| {
            let job = group.remote.as_ref().map(|remote| &remote.job);
            job.is_some_and(|job| job.failure_detector.with(|known| known.can_be_shared(group.origin.epoch)))
        };
        let relative = relative.filter(can_be_shared);
        let (table, process_context, mut shm) = self.get_table(ready, relative)?;
        let relative = relative.filter(|_| table.world_ranks.is_some());
        let is_new_job = table.intra_node.len() < table.hosts.len() && relative.is_none();
        let listening =
            is_new_job.then(|| self.get_addresses(rendezvous_point, &table, &process_context)).transpose()?;

        // A rank that fails from here on still listens until all have heard why, or they would report only that it does
        // not.
        let _listeners = listening.as_ref().map(|listening| listening.listeners.clone());
        let has_fabric = listening.as_ref().is_some_and(|listening| !listening.endpoints.is_empty());
        let job = match self.attach(&process_context, &table.intra_node) {
            Ok(members) => {
                shm =
                    shm.with_members(table.context_id, rank, members, |reader| table.localities.numa_placement(reader));
                let started = listening.map(|listening| self.start_job(&process_context, table.context_id, listening));
                started.or(relative.map(|group| Ok(group.remote().job.clone()))).transpose()
            }
            Err(error) => Err(error),
        };
        if has_fabric {
            self.try_fabric(&job)?;
        }
        let mut origin = relative.map_or(
            Origin {
                process_context,
                job_id: table.context_id,
                world_rank: WorldRank(rank),
                lineage: Lineage::default(),
                epoch: 0,
                single_copy_obstacle: None,
            },
            |group| group.origin.clone(),
        );
        let remote = job.as_ref().ok().and_then(Option::clone).map(|job| {
            let members = RankMap { size: self.size, world_ranks: table.world_ranks.unwrap_or_default().into() };
            RemoteMembers::accept(job, table.context_id, origin.epoch, 0, shm.own().clone()).with_members(&shm, members)
        });
        // This exchange also keeps every rank here until all have mapped its memory.
        let capabilities = job.and_then(|_| {
            let tuning = (rank == 0).then(|| tables::find(settings)).transpose()?;
            Ok(Capabilities { obstacle: single_copy_obstacle(&shm, settings), tuning })
        });
        let Capabilities { obstacle, tuning } = self.ask(capabilities)?;
        let tuning = tuning.map(tables::Text::parse).transpose()?.unwrap_or_default();
        origin.single_copy_obstacle = obstacle.map(Arc::from);
        let group = Group::new(origin, shm, remote, table.localities, 0);
        log::links(&group, settings);
        if rank == 0 && group.remote.is_some() {
            fabric::hint(settings);
        }
        log::binding(&group, settings);
        Ok(Joined { group, oversubscription: table.oversubscription, is_spread: table.root_ip.is_some(), tuning })
    }

    /// The first round, for which the rank reserves its status block.
    fn get_table(
        &self,
        ready: Result<()>,
        relative: Option<&Group>,
    ) -> Result<(Table, Arc<ProcessContext>, Directory)> {
        let settings = self.settings;
        // Here, so that all ranks hear if it fails.
        let reserved = ready.and_then(|()| {
            trace::prepare(&mut settings.clone())?;
            export::prepare(&mut settings.clone())?;
            Rail::named(&settings.interfaces, false)?;
            let process_context = ProcessContext::get()?;
            let shm = Directory::reserve(process_context.memory.clone())?;
            Ok((process_context, shm))
        });
        let peer_info = reserved
            .as_ref()
            .map_err(Error::clone)
            .and_then(|(process_context, shm)| self.peer_info(process_context, shm.own(), relative));
        let answer = self.arrive(shared_config(settings), peer_info)?;
        let (process_context, shm) = reserved?;
        let (_, intra_node) = answer.particular.first().ok_or_else(garbled)?;
        let table = Table { intra_node: decode(intra_node)?, ..decode(&answer.common)? };
        if table.hosts.len() != self.size as usize || !table.intra_node.iter().any(|&(member, _)| member == self.rank) {
            return Err(garbled());
        }
        Ok((table, process_context, shm))
    }

    /// The rounds in which the ranks of a job that spans hosts open their listeners, and learn each other's.
    fn get_addresses(
        &self,
        rendezvous_point: &RendezvousPoint,
        table: &Table,
        process_context: &ProcessContext,
    ) -> Result<Listening> {
        let rail = self.default_rail(table, &rendezvous_point.addresses)?;
        let listeners = rail.and_then(|rail| self.listen(rendezvous_point, table, process_context, rail));
        let addresses: Vec<Address> = self.ask(listeners.as_ref().map(|it| &it.addresses).map_err(Error::clone))?;
        let listeners = listeners?;
        let addresses =
            AddressTable::new(table.hosts.clone(), addresses, listeners.rails.len(), self.settings.endpoints as usize);
        let (addresses, endpoints) =
            self.open_fabric(addresses.ok_or_else(garbled)?, &listeners.rails, table.turn(self.rank))?;
        Ok(Listening { listeners: Arc::new(listeners), addresses, endpoints })
    }

    /// Starts the threads of a rank whose job spans hosts, and makes sure that the next host can be reached.
    fn start_job(&self, process_context: &ProcessContext, context_id: u64, listening: Listening) -> Result<Arc<Job>> {
        let Listening { listeners, addresses, endpoints } = listening;
        let memory = &process_context.memory;
        let world_rank = WorldRank(self.rank);
        let next = WorldRank(neighbour(addresses.hosts(), self.rank, 0));
        let table = Arc::new(addresses);
        let fabric = Fabric::start(endpoints, &table, (context_id, world_rank), &memory.own, self.settings)?;
        let silence_limit = self.settings.silence_limit();
        let network = Network { listeners, table, fabric, keepalive: Keepalive::new(silence_limit).interval };
        network.check_descriptors()?;
        let job = Job::start(network, world_rank, memory.own.clone(), silence_limit)?;
        let time_limit = self.probing_limit(PROBING);
        job.network.probe(world_rank, next, time_limit)?;
        job.await_watches(world_rank, memory.notifier(), time_limit, || self.is_moot())?;
        Ok(Arc::new(job))
    }

    fn peer_info(&self, process_context: &ProcessContext, own: &Member, relative: Option<&Group>) -> Result<PeerInfo> {
        let settings = self.settings;
        // A wrong name is an error even in a job that turns out to have one host.
        if settings.ofi_provider.is_some() {
            choice::provider(settings)?;
        }
        let names = rustix::system::uname();
        let site = site();
        let host = digest(format!("{:?}", (site, names.nodename(), &settings.host_id)));
        let source = locality::source(settings);
        let cpus = tutti_topology::affinity::current();
        source.check().map_err(tutti_topology::Error::in_settings)?;
        Ok(PeerInfo {
            shm_handle: ShmHandle {
                process_context: process_context.id,
                password: process_context.password,
                status_block: own.status_block,
                id: own.id,
            },
            machine: machine(),
            site,
            host: if settings.transports.shm { host } else { u64::from_ne_bytes(random()?) },
            cpus: cpus.iter().map(|cpu| cpu as u16).collect(),
            quota: locality::cpu_quota_group(),
            locality: source.locality(&cpus),
            member_of: relative.map(|group| (group.origin.job_id, group.origin.world_rank)),
        })
    }

    fn listen(
        &self,
        rendezvous_point: &RendezvousPoint,
        table: &Table,
        process_context: &ProcessContext,
        default: Rail,
    ) -> Result<Listeners> {
        let settings = self.settings;
        let inter_node = neighbour(&table.hosts, self.rank, 0);
        let refuse = |cause: &str| {
            Err(Error::new(ErrorKind::Setting, format!("it shares no memory with rank {inter_node}, {cause}")))
        };
        if !(settings.transports.tcp || settings.transports.ofi) {
            return refuse("which is on another host, and TUTTI_TRANSPORTS does not allow tcp or ofi");
        }
        if !rendezvous_point.is_secret {
            return refuse("and a job across hosts needs TUTTI_SECRET");
        }
        let mut rails = Rail::named(&settings.interfaces, default.ip.is_ipv6())?;
        if rails.is_empty() {
            rails.push(default);
        }
        if rails.len() * settings.endpoints as usize > MAX_LISTENERS {
            return Err(Error::new(
                ErrorKind::Setting,
                format!("`endpoints` times `interfaces` may be at most {MAX_LISTENERS}"),
            ));
        }
        let key = blake3::keyed_hash(&rendezvous_point.key, &table.context_id.to_le_bytes()).into();
        let credentials = Credentials { key, encrypts: settings.encryption };
        Listeners::open(process_context.control.connection_manager()?, credentials, rails, settings.endpoints as usize)
    }

    fn attach(&self, process_context: &ProcessContext, intra_node: &[(Rank, ShmHandle)]) -> Result<Vec<Member>> {
        let own = self.rank;
        let deadline = Instant::now() + self.settings.start_limit();
        let member = |&(rank, shm_handle): &(Rank, ShmHandle)| match process_context.process(
            shm_handle.process_context,
            &shm_handle.password,
            deadline,
        ) {
            Ok(process) => Ok(Member { rank, process, status_block: shm_handle.status_block, id: shm_handle.id }),
            Err(error) => Err(Error::blaming(
                if error.kind() == ErrorKind::System { own } else { rank },
                error.kind(),
                format!("rank {own} cannot share memory with rank {rank}: {error}"),
            )),
        };
        intra_node.iter().map(member).collect()
    }
}

/// The same for processes under one kernel.
fn machine() -> u64 {
    digest(std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default())
}

/// The same for processes that reach each other's Unix sockets: one user's, under one kernel, in one network namespace.
pub fn site() -> u64 {
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    digest(format!("{:?}", (machine(), namespace, rustix::process::geteuid())))
}

/// The rank that has the same place on the next host, so that every host and most ranks are somebody's neighbour;
/// or the one `offset` places after it.
fn neighbour(hosts: &[u32], rank: Rank, offset: usize) -> Rank {
    let on = |host: u32| (0..).zip(hosts).filter(move |&(_, &label)| label == host).map(|(rank, _)| rank);
    let own = hosts[rank as usize];
    let next: Vec<Rank> = on(if hosts.contains(&(own + 1)) { own + 1 } else { 0 }).collect();
    next.get((on(own).take_while(|&other| other != rank).count() + offset) % next.len().max(1)).copied().unwrap_or(0)
}

/// Why this rank cannot read the others on its host through the kernel, if it cannot.
fn single_copy_obstacle(shm: &Directory, settings: &Settings) -> Option<String> {
    let rank = shm.own().rank;
    if !settings.single_copy {
        return Some(format!("rank {rank} has `single_copy` off"));
    }
    let (peer, error) = shm.members.iter().find_map(|member| Some((member.rank, member.process.probe().err()?)))?;
    Some(format!("rank {rank} cannot read rank {peer} with process_vm_readv: {error}"))
}

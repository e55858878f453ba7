//! Start-up: from a rendezvous point to a group whose members on this host are mapped, and whose others have addresses.

mod environment;
mod fabric;
mod id;
mod log;
mod messages;
mod rails;
mod rendezvous_point;
mod root;
mod wire;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use environment::Membership;
pub use environment::warn_of_open_store;
pub use id::UniqueId;
pub(crate) use messages::Oversubscription;
use messages::{Capabilities, GRACE, Hello, PeerInfo, ShmHandle, Table};
use rendezvous_point::RendezvousPoint;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;
use tutti_ofi::Endpoint;
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::error::{Error, ErrorKind, Report, Result};
use tutti_sys::hash::digest;
use tutti_sys::random;
use tutti_transport::connect::address::{Address, AddressTable};
use tutti_transport::connect::listeners::Listeners;
use tutti_transport::connect::rail::Rail;
use tutti_transport::context::ProcessContext;
use tutti_transport::network::Network;
use tutti_transport::ofi::{Fabric, choice};
use tutti_transport::rank_map::{RankMap, WorldRank};
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;
use wire::{SMALL, Wire};

use crate::group::{Group, Origin};
use crate::remote::{Job, RemoteMembers};
use crate::{locality, tables, trace};

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1 << 20;
/// The most ranks that share one host's memory.
pub const MAX_RANKS_A_HOST: usize = 4096;
/// The most listeners a rank, which is rails times endpoints, that fit its message to the root.
const MAX_LISTENERS: usize = SMALL / 20;
/// How long a neighbour has to answer on a network that the job cannot do without.
const PROBING: Duration = Duration::from_secs(60);

/// A rank that has met its job.
pub struct Joined {
    pub group: Group,
    pub oversubscription: Oversubscription,
    /// Whether some ranks could reach the root only over TCP.
    pub is_spread: bool,
    /// Rank 0's.
    pub tuning: Option<Arc<tutti_settings::Table>>,
}

/// Joins the ranks that share `id`, of which there are several.
pub fn join(id: &UniqueId, rank: Rank, size: u32, settings: &Settings) -> Result<Joined> {
    id.check_secret(rank, settings)?;
    let rendezvous_point = id.rendezvous_point(settings);
    let session =
        Session { wire: rendezvous_point.enter(rank, settings.silence_limit(), || Ok(()))?, rank, size, settings };
    let joined = session.attend(&rendezvous_point, Ok(()));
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
    let wire = rendezvous_point.enter(rank, settings.timeout, || {
        if let (Some(listen), None) = (&mut listen, &root) {
            root = rendezvous_point.open(settings.timeout, || {
                listen().unwrap_or_else(|error| {
                    listening = Err(error);
                    None
                })
            })?;
        }
        Ok(())
    })?;
    let joined = Session { wire, rank, size, settings }.attend(rendezvous_point, listening);
    root.into_iter().for_each(root::Root::join);
    joined
}

/// What must be equal on all ranks, because it decides the layout of shared memory, the links or the algorithms.
fn shared_config(settings: &Settings) -> Vec<(String, String)> {
    let own = [
        ("transports", settings.transports.to_string()),
        ("endpoints", settings.endpoints.to_string()),
        ("ofi_provider", settings.ofi_provider.as_deref().map_or("none".into(), str::to_lowercase)),
        ("ofi_strict", settings.ofi_strict.to_string()),
    ];
    let named =
        settings.shared_config().into_iter().chain(own).map(|(name, value)| (format!("`{name}` setting"), value));
    [("version of Tutti".into(), env!("CARGO_PKG_VERSION").into())].into_iter().chain(named).collect()
}

/// One rank's side of the bootstrap.
struct Session<'s> {
    wire: Wire,
    rank: Rank,
    size: u32,
    settings: &'s Settings,
}

impl Session<'_> {
    fn deadline(&self) -> Instant {
        Instant::now() + self.settings.timeout + GRACE
    }

    /// Within half the timeout, so that the root hears why a probe has failed before it gives up on this rank.
    fn probing_until(&self, time_limit: Duration) -> Instant {
        Instant::now() + time_limit.min(self.settings.timeout / 2)
    }

    /// Sends this rank's part, or its error, and returns the root's answer of up to `bytes_a_rank` for each rank.
    fn ask<Answer: DeserializeOwned>(&self, part: Result<impl Serialize>, bytes_a_rank: usize) -> Result<Answer> {
        let rank = self.rank;
        let part = part.map_err(|error| match error.report() {
            Report { kind, rank: None, message } => {
                Report { kind, rank: Some(rank), message: format!("rank {rank}: {message}") }
            }
            blaming => blaming,
        });
        // If the root has answered and gone, the answer says more than the failure to send.
        let _ = self.wire.send(&part, self.deadline());
        let answer =
            self.wire.receive::<Result<Answer, Report>>(SMALL + self.size as usize * bytes_a_rank, self.deadline());
        Ok(answer.map_err(|error| {
            let kind = if error.kind() == io::ErrorKind::TimedOut { ErrorKind::Timeout } else { ErrorKind::PeerLost };
            Error::blaming(
                0,
                kind,
                format!("rank {rank} lost rank 0, or the maker of its unique id, during start-up: {error}"),
            )
        })??)
    }

    fn attend(self, rendezvous_point: &RendezvousPoint, ready: Result<()>) -> Result<Joined> {
        let rank = self.rank;
        let settings = self.settings;
        let _ =
            self.wire.send(&Hello { rank, size: self.size, shared_config: shared_config(settings) }, self.deadline());
        // Here, so that all ranks hear if it fails.
        let ready = ready.and_then(|()| trace::prepare(&mut settings.clone()));
        let reserved = ready.and_then(|()| {
            Rail::named(&settings.interfaces, false)?;
            let process_context = ProcessContext::get()?;
            let shm = Directory::reserve(process_context.memory.clone())?;
            Ok((process_context, shm))
        });
        let peer_info = reserved
            .as_ref()
            .map_err(Error::clone)
            .and_then(|(process_context, shm)| self.peer_info(process_context, shm.own()));
        let table: Table = self.ask(peer_info, 64)?;
        let (process_context, mut shm) = reserved?;
        if table.hosts.len() != self.size as usize || !table.intra_node.iter().any(|&(member, _)| member == rank) {
            return Err(garbled());
        }

        let mut network = None;
        if table.intra_node.len() < table.hosts.len() {
            let rail = self.default_rail(&table)?;
            let listeners = rail.and_then(|rail| self.listen(rendezvous_point, &table, &process_context, rail));
            let own = listeners.as_ref().map(|it| &it.addresses).map_err(Error::clone);
            let addresses: Vec<Address> = self.ask(own.clone(), own.map_or(0, Vec::len) * 20)?;
            let listeners = listeners?;
            let turn = table.turn(rank);
            let addresses =
                AddressTable::new(table.hosts, addresses, listeners.rails.len(), settings.endpoints as usize);
            let (addresses, endpoints) = self.open_fabric(addresses.ok_or_else(garbled)?, &listeners.rails, turn)?;
            network = Some((Arc::new(listeners), addresses, endpoints));
        }

        // A rank that fails from here on still listens until all have heard why, or they would report only that it does
        // not.
        let _listeners = network.as_ref().map(|(listeners, ..)| listeners.clone());
        let has_fabric = network.as_ref().is_some_and(|(.., endpoints)| !endpoints.is_empty());
        let job = match self.attach(&process_context, &table.intra_node) {
            Ok(members) => {
                shm =
                    shm.with_members(table.context_id, rank, members, |reader| table.localities.numa_placement(reader));
                let start = |(listeners, addresses, endpoints)| {
                    self.start_job(&process_context, table.context_id, listeners, addresses, endpoints)
                };
                network.map(start).transpose()
            }
            Err(error) => Err(error),
        };
        if has_fabric {
            self.try_fabric(&job)?;
        }
        let mut remote = None;
        let obstacle = job.map(|job| {
            if let Some(job) = job {
                let everybody = RankMap { size: self.size, world_ranks: Arc::default() };
                remote = Some(
                    RemoteMembers::accept(Arc::new(job), table.context_id, 0, shm.own().clone())
                        .with_members(rank, everybody),
                );
            }
            single_copy_obstacle(&shm, settings)
        });
        // This exchange also keeps every rank here until all have mapped its memory.
        let capabilities = obstacle.and_then(|obstacle| {
            Ok(Capabilities { obstacle, tuning: if rank == 0 { tables::find(settings)? } else { None } })
        });
        let Capabilities { obstacle, tuning } =
            self.ask(capabilities, Capabilities::BYTES.div_ceil(self.size as usize))?;
        let tuning = tuning.as_ref().map(tables::Text::parse).transpose()?;
        let origin = Origin {
            process_context,
            job_id: table.context_id,
            world_rank: WorldRank(rank),
            single_copy_obstacle: obstacle.map(Arc::from),
        };
        let group = Group::new(origin, shm, remote, table.localities, 0);
        log::links(&group, settings);
        if rank == 0 && group.remote.is_some() {
            fabric::hint(settings);
        }
        log::binding(&group, settings);
        Ok(Joined { group, oversubscription: table.oversubscription, is_spread: table.root_ip.is_some(), tuning })
    }

    /// Starts the threads of a rank whose job spans hosts, and makes sure that the next host can be reached.
    fn start_job(
        &self,
        process_context: &ProcessContext,
        context_id: u64,
        listeners: Arc<Listeners>,
        addresses: AddressTable,
        endpoints: Vec<Vec<Endpoint>>,
    ) -> Result<Job> {
        let own = &process_context.memory.own;
        let monitored_peer = neighbour(addresses.hosts(), self.rank, 0);
        let table = Arc::new(addresses);
        let fabric = Fabric::start(endpoints, &table, (context_id, WorldRank(self.rank)), own, self.settings)?;
        let network = Network { listeners, table, fabric };
        let job = Job::start(
            network,
            WorldRank(self.rank),
            WorldRank(monitored_peer),
            own.clone(),
            self.settings.silence_limit(),
        )?;
        job.probe(WorldRank(self.rank), WorldRank(monitored_peer), self.probing_until(PROBING))?;
        Ok(job)
    }

    fn peer_info(&self, process_context: &ProcessContext, own: &Member) -> Result<PeerInfo> {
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
            timeout: settings.timeout,
            first_warning: settings.first_warning().filter(|_| settings.timeout >= Settings::NO_TIMEOUT),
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
        Listeners::open(process_context.control.connection_manager()?, key, rails, settings.endpoints as usize)
    }

    fn attach(&self, process_context: &ProcessContext, intra_node: &[(Rank, ShmHandle)]) -> Result<Vec<Member>> {
        let own = self.rank;
        let deadline = Instant::now() + self.settings.timeout;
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

fn garbled() -> Error {
    Error::new(ErrorKind::System, "the meeting's root sent a table that does not fit the job")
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

//! Finds a process's job, and that job's rendezvous point, in its settings or from its launcher.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use socket2::Socket;
use tutti_launch::{Carrier, FirstHost, Job};
use tutti_plan::Rank;
use tutti_settings::{Level, Settings};
use tutti_sys::clock::Stopwatch;
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::fork::PerProcess;
use tutti_sys::thread::unpoisoned;
use tutti_transport::connect::rail;

use super::rendezvous_point::{RendezvousPoint, job_key, listen_anywhere, listen_everywhere};
use super::{Joined, UniqueId, meet};

/// What a launcher carried, which it does only once in a process's life.
pub struct Launched {
    id: UniqueId,
    /// Rank 0's, kept for later communicators while the job spans hosts.
    listener: Option<Arc<Socket>>,
    spans_hosts: bool,
}

/// A process's place in its job.
pub struct Membership {
    pub rank: Rank,
    pub size: u32,
    launcher: Option<Job>,
}

fn refuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Setting, message)
}

/// Whether `tutti run` has started a launcher, which has then started this process.
fn has_inner_launcher() -> bool {
    std::env::var(tutti_launch::OUTER_MARKS).is_ok_and(|outer| outer != tutti_launch::marks())
}

/// The pods of Kubernetes' indexed jobs may be ranks, or may be independent. Ranks that ran alone would reduce nothing.
fn refuse_indexed_job() -> Result<()> {
    if std::env::var_os("JOB_COMPLETION_INDEX").is_none_or(|index| index.is_empty()) {
        return Ok(());
    }
    Err(refuse(
        "JOB_COMPLETION_INDEX is set, so this may be one of several ranks; set TUTTI_RANK and TUTTI_WORLD_SIZE to \
         join the pods, or TUTTI_WORLD_SIZE=1 to run each alone",
    ))
}

/// A scheduler may start a rank before the name of rank 0's host is known.
fn await_name(address: &str, settings: &Settings) {
    let mut stopwatch = Stopwatch::start();
    while address.to_socket_addrs().is_err()
        && stopwatch.elapsed() < settings.start_limit().min(Duration::from_secs(60))
    {
        std::thread::sleep(Duration::from_millis(250));
    }
}

/// For a job across hosts whose token goes through PyTorch's store. It warns once, unless there is a secret.
pub fn warn_of_open_store(settings: &Settings) {
    static WARNED: Once = Once::new();
    let warning = "the job spans hosts and has no TUTTI_SECRET, so whoever can reach PyTorch's store can join it";
    if settings.secret.is_none() {
        WARNED.call_once(|| settings.log(Level::Warn, format_args!("{warning}; set the same secret on every rank")));
    }
}

impl Membership {
    /// From Tutti's own settings if they give a rank, else from a launcher, and else a job of one.
    pub fn find(settings: &Settings) -> Result<Self> {
        let detect = || Job::detect(settings.pmix_library.as_deref().map(Path::new));
        match (settings.rank, settings.world_size) {
            (Some(0), Some(1)) if has_inner_launcher() => Ok(detect()?.map_or(Self::given(0, 1), Self::launched)),
            (Some(rank), Some(size)) if rank < size => Ok(Self::given(rank, size)),
            (Some(rank), Some(size)) => Err(refuse(format!("TUTTI_RANK is {rank}, but TUTTI_WORLD_SIZE is {size}"))),
            (Some(_), None) => Err(refuse("TUTTI_RANK is set, but TUTTI_WORLD_SIZE is not")),
            (None, Some(1)) => Ok(Self::given(0, 1)),
            (None, size) => match (detect()?, size) {
                (Some(job), Some(size)) if size != job.size => {
                    Err(refuse(format!("TUTTI_WORLD_SIZE is {size}, but {} started {} ranks", job.launcher, job.size)))
                }
                (Some(job), _) => Ok(Self::launched(job)),
                (None, Some(_)) => Err(refuse("TUTTI_WORLD_SIZE is set, but TUTTI_RANK is not")),
                (None, None) => refuse_indexed_job().map(|()| Self::given(0, 1)),
            },
        }
    }

    pub fn given(rank: Rank, size: u32) -> Self {
        Self { rank, size, launcher: None }
    }

    fn launched(job: Job) -> Self {
        Self { rank: job.rank, size: job.size, launcher: Some(job) }
    }

    /// Meets the other ranks, of which there is at least one.
    pub fn join(&self, settings: &Settings) -> Result<Joined> {
        if let Some(address) = &settings.rendezvous {
            return self.at_rendezvous(address, "TUTTI_RENDEZVOUS", "rendezvous", settings);
        }
        let name = match self.launcher.as_ref().map(|job| (job, job.carrier())) {
            Some((job, Carrier::Store { open, is_on_one_host })) => {
                return self.through_launcher(job, open, is_on_one_host, settings);
            }
            Some((_, Carrier::FirstHost(first))) if settings.secret.is_some() => {
                await_name(&first.address(), settings);
                return self.at_rendezvous(&first.address(), first.variable, &first.name, settings);
            }
            Some((_, Carrier::None { remedy } | Carrier::FirstHost(FirstHost { remedy, .. }))) => {
                return Err(refuse(remedy));
            }
            Some((_, Carrier::OneHost { name })) => name,
            None if settings.secret.is_some() => String::new(),
            None => {
                return Err(refuse(
                    "a job's ranks find each other by TUTTI_SECRET, and across hosts by TUTTI_RENDEZVOUS too: set \
                     them, or use a launcher",
                ));
            }
        };
        let advice =
            "without TUTTI_RENDEZVOUS all ranks must run on one host, as one user, with the same TUTTI_SECRET".into();
        let key = job_key(settings, name.as_bytes());
        let is_secret = settings.secret.is_some();
        self.meet(
            &RendezvousPoint {
                key,
                is_secret,
                addresses: Vec::new(),
                here: Some(String::new()),
                opens_late: true,
                advice,
            },
            settings,
            || Ok(None),
        )
    }

    fn meet(
        &self,
        rendezvous_point: &RendezvousPoint,
        settings: &Settings,
        listen: impl FnMut() -> Result<Option<Arc<Socket>>>,
    ) -> Result<Joined> {
        meet(rendezvous_point, self.rank, self.size, settings, (self.rank == 0).then_some(listen))
    }

    /// Meets the job called `name` at a `host:port` of rank 0's, which comes from `variable`.
    pub fn at_rendezvous(&self, rendezvous: &str, variable: &str, name: &str, settings: &Settings) -> Result<Joined> {
        let resolved =
            rendezvous.to_socket_addrs().map_err(|error| refuse(format!("{variable} is {rendezvous}: {error}")));
        let mut addresses: Vec<SocketAddr> = resolved?.collect();
        let own = addresses.iter().copied().find(|address| rail::is_own(address.ip()));
        let is_secret = settings.secret.is_some();
        if !is_secret {
            own.ok_or_else(|| {
                refuse(format!(
                    "{variable} is {rendezvous}, on another host, and a job across hosts needs TUTTI_SECRET"
                ))
            })?;
            addresses.clear();
        }
        let advice = format!("all ranks need the same {variable} and TUTTI_SECRET");
        // Hosts may spell the address differently, so it is no part of the key.
        let key = job_key(settings, name.as_bytes());
        let here = own.map(|own| own.to_string());
        let rendezvous_point = RendezvousPoint { key, is_secret, addresses, here, opens_late: true, advice };
        let Some(own) = own else {
            if self.rank != 0 {
                return self.meet(&rendezvous_point, settings, || Ok(None));
            }
            // If a root is there, this rank 0 is one too many, and all should be told.
            let advice = format!("{variable} must give an address of rank 0's host");
            return self
                .meet(&RendezvousPoint { opens_late: false, advice, ..rendezvous_point }, settings, || Ok(None));
        };
        let listen = || {
            // Many hosts know their own name as a loopback address, while others know it as a real one.
            let host = rendezvous.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
            let is_alias =
                own.ip().is_loopback() && host.parse::<IpAddr>().is_err() && !host.eq_ignore_ascii_case("localhost");
            let listening =
                is_secret.then(|| if is_alias { listen_everywhere(own.port()) } else { rail::listen(own) }).transpose();
            Ok(listening
                .to(&format!("listen at {rendezvous}, the {variable}"))?
                .map(|(listener, _)| Arc::new(listener)))
        };
        self.meet(&rendezvous_point, settings, listen)
    }

    fn through_launcher(&self, job: &Job, is_open: bool, is_on_one_host: bool, settings: &Settings) -> Result<Joined> {
        static LAUNCHED: PerProcess<Mutex<Option<Launched>>> = PerProcess::new();
        let mut launched = unpoisoned(LAUNCHED.get().lock());
        let launched = match &mut *launched {
            Some(launched) => launched,
            empty => empty.insert(self.exchange(job, is_on_one_host, settings)?),
        };
        let advice =
            "TUTTI_INTERFACES on rank 0 picks the address, and TUTTI_SECRET must be the same on all ranks or on none"
                .into();
        let mut rendezvous_point =
            RendezvousPoint { opens_late: true, advice, ..launched.id.rendezvous_point(settings) };
        rendezvous_point.addresses.retain(|_| launched.spans_hosts);
        let guard = match (&settings.secret, is_open) {
            (Some(_), _) => "TUTTI_SECRET",
            (None, false) => "a random token",
            (None, true) => "a random token that anybody who reaches the launcher's store can read",
        };
        settings.log(
            Level::Info,
            format_args!("rank {} was started by {}; the job is guarded by {guard}", self.rank, job.launcher),
        );
        let joined = self.meet(&rendezvous_point, settings, || Ok(launched.listener.clone()))?;
        if is_open && self.rank == 0 && joined.group.remote.is_some() {
            warn_of_open_store(settings);
        }
        if !joined.is_spread {
            launched.spans_hosts = false;
            launched.listener.take().inspect(|listener| _ = listener.shutdown(std::net::Shutdown::Both));
        }
        Ok(joined)
    }

    /// Has the launcher carry rank 0's id to all ranks, or else the reason why it has none.
    fn exchange(&self, job: &Job, is_on_one_host: bool, settings: &Settings) -> Result<Launched> {
        let share = |ticket: Option<&[u8]>| {
            job.share(ticket, settings.start_limit(), settings.pmix_library.as_deref().map(Path::new))
        };
        if self.rank != 0 {
            let ticket = share(None)?;
            let id = ticket[..].try_into().ok().and_then(|bytes| UniqueId::from_bytes(bytes).ok());
            let refused = || {
                Error::blaming(
                    0,
                    ErrorKind::Setting,
                    format!("rank 0: {}", String::from_utf8_lossy(&ticket).trim_end()),
                )
            };
            return Ok(Launched { id: id.ok_or_else(refused)?, listener: None, spans_hosts: true });
        }
        let made = (!is_on_one_host).then(|| listen_anywhere(settings)).transpose().and_then(|listening| {
            let (listener, addresses) = listening.unzip();
            Ok((UniqueId::new(settings)?.at(&addresses.unwrap_or_default()), listener))
        });
        let excuse =
            |error: &Error| std::array::from_fn(|at| error.to_string().as_bytes().get(at).copied().unwrap_or(b' '));
        let shared = share(Some(&made.as_ref().map_or_else(excuse, |(id, _)| id.to_bytes())));
        let (id, listener) = made?;
        shared?;
        Ok(Launched { id, listener, spans_hosts: true })
    }
}

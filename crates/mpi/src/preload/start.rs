//! Makes Tutti's communicator for one of the MPI's. The ranks agree through the MPI, so all succeed or none does.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tutti_core::{Communicator, Error, ErrorKind, Result, Settings, UniqueId};
use tutti_settings::Level;

use crate::native::abi::Word;
use crate::native::{Code, Mpi, Place, Progress, symbols};

/// All ranks are present when Tutti starts, so a longer wait means that they cannot reach each other.
const START_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a rank waits in a collective before it begins to keep the MPI's messages moving.
const PATIENCE: Duration = Duration::from_micros(10);
/// Tutti cannot tell the memory of these GPU runtimes from the host's. An MPI that accepts it has loaded one.
const OTHER_GPU_RUNTIMES: [&str; 3] = ["libamdhip64", "libhsa-runtime64", "libze_loader"];

pub static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(|| {
    let mut settings = crate::load_settings()?;
    settings.start_timeout.get_or_insert(START_TIMEOUT.min(settings.timeout));
    Ok(settings)
});

/// After one failure no communicator is tried again, since each try may last for the whole timeout.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

enum Failure {
    /// The same on all ranks.
    Agreed(String),
    Earlier,
    Mpi(Code),
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self::Mpi(code)
    }
}

struct Start<'a> {
    mpi: &'a Mpi,
    comm: Word,
    place: Place,
}

/// A collective of `comm`. The new communicator shares the connections of the `world`, if there is one.
pub fn start(mpi: &Mpi, comm: Word, place: Place, world: Option<&Communicator>) -> Result<Option<Communicator>, Code> {
    match (Start { mpi, comm, place }).run(world) {
        Ok(communicator) => Ok(Some(communicator)),
        Err(Failure::Mpi(code)) => Err(code),
        Err(Failure::Earlier) => Ok(None),
        Err(Failure::Agreed(cause)) => {
            if !HAS_FAILED.swap(true, Ordering::Relaxed) {
                Level::Warn.write(format_args!("Tutti cannot start, so the MPI runs the collectives: {cause}"));
            }
            Ok(None)
        }
    }
}

fn usable_settings() -> Result<&'static Settings> {
    let objects = symbols::loaded_objects();
    match OTHER_GPU_RUNTIMES.iter().find(|name| objects.iter().any(|it| it.to_string_lossy().contains(*name))) {
        Some(name) => {
            Err(Error::new(ErrorKind::Usage, format!("{name} is loaded, and Tutti knows only NVIDIA's GPU memory")))
        }
        None => SETTINGS.as_ref().map_err(Clone::clone),
    }
}

impl Start<'_> {
    fn run(&self, world: Option<&Communicator>) -> Result<Communicator, Failure> {
        let site = tutti_core::site() as i64;
        let warmup = SETTINGS.as_ref().map_or(0, |settings| settings.mpi_warmup.into());
        let has_failed = HAS_FAILED.load(Ordering::Relaxed).into();
        // The largest of a value and of its complement show whether all ranks have the same.
        let (settings, [has_failed, site, not_site, warmup, not_warmup]) =
            self.agree(usable_settings(), [has_failed, site, !site, warmup, !warmup])?;
        if has_failed != 0 {
            return Err(Failure::Earlier);
        }
        if warmup != !not_warmup {
            return Err(Failure::Agreed("the ranks differ in the `mpi_warmup` setting".into()));
        }
        let generate = if site == !not_site { UniqueId::generate_local } else { UniqueId::generate };
        let made = (self.place.rank == 0).then(|| generate(settings)).transpose();
        let bytes = made.iter().flatten().next().map_or([0; 128], |id| id.to_bytes());
        let id = UniqueId::from_bytes(self.mpi.broadcast(self.comm, 0, bytes)?);
        let joined = match made.and(id) {
            Ok(id) => self.join(&id, settings, world)?,
            Err(error) => Err(error),
        };
        Ok(self.agree(joined, [0; 5])?.0)
    }

    /// Joins on another thread, since peers may need this one in the MPI to finish the broadcast before.
    fn join(
        &self,
        id: &UniqueId,
        settings: &Settings,
        world: Option<&Communicator>,
    ) -> Result<Result<Communicator>, Code> {
        let Place { rank, size, .. } = self.place;
        let mut progress = Progress::new(self.mpi)?;
        let waiting = std::thread::current();
        let (sender, receiver) = std::sync::mpsc::channel();
        let (id, settings, world) = (*id, settings.clone(), world.cloned());
        let join = move || {
            let joined = Communicator::join_beside(world.as_ref(), &id, rank, size, &settings);
            _ = sender.send(joined.and_then(|comm| comm.set_patience(PATIENCE).map(|()| comm)));
            waiting.unpark();
        };
        Ok(tutti_core::spawn("tutti-start", join).and_then(|thread| {
            loop {
                let has_ended = thread.is_finished();
                match receiver.try_recv() {
                    Ok(joined) => return joined,
                    Err(_) if has_ended => return Err(Error::new(ErrorKind::System, "an internal error in Tutti")),
                    Err(_) => progress.make(),
                }
                std::thread::park_timeout(Duration::from_micros(200));
            }
        }))
    }

    /// Fails on all ranks, with the first rank's cause, if `own` is an error on any. Also gives the largest `values`.
    fn agree<T>(&self, own: Result<T>, values: [i64; 5]) -> Result<(T, [i64; 5]), Failure> {
        let [a, b, c, d, e] = values;
        let vote = if own.is_ok() { i64::MIN } else { -(self.place.rank as i64) };
        let [vote, values @ ..] = self.mpi.largest(self.comm, [vote, a, b, c, d, e])?;
        let text = match own {
            Ok(own) if vote == i64::MIN => return Ok((own, values)),
            Ok(_) => String::new(),
            Err(error) => error.to_string(),
        };
        let rank = vote.unsigned_abs() as usize;
        let padded: [u8; 1024] = std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(b' '));
        let text = self.mpi.broadcast(self.comm, rank, padded)?;
        Err(Failure::Agreed(format!("on rank {rank}: {}", String::from_utf8_lossy(&text).trim_end())))
    }
}

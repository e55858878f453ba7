//! A rank's way into a job.

use std::fmt;

use tutti_core::{Counts, Work};

use crate::call::Kind;
use crate::{Call, Element, Error, Result, Settings, Status, Straggler, UniqueId};

/// One rank's membership in a set of ranks that communicate.
///
/// A clone is another handle to the same rank, for another thread. Collectives run in the order in which they were
/// made or started. When the last handle is dropped the rank leaves, once its last messages have been delivered.
#[derive(Clone)]
pub struct Communicator(pub(crate) tutti_core::Communicator);

impl Communicator {
    /// Joins the job that `tutti run`, torchrun, an MPI's launcher or Slurm started, and waits for all its ranks. A
    /// program that was started on its own becomes a job of one rank.
    pub fn from_env() -> Result<Self> {
        Self::from_settings(&Settings::load()?)
    }

    /// Like [`Self::from_env`], for a program that overrides some settings.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        tutti_core::Communicator::from_env(&settings.0).map(Self)
    }

    /// Joins as rank `rank` of `size`, and waits for all the others. One of them generates `id`, and hands it to the
    /// rest by any means that outsiders cannot read.
    ///
    /// ```
    /// use tutti_ccl::{Communicator, Settings, UniqueId};
    ///
    /// let mut settings = Settings::load()?;
    /// let id = UniqueId::generate(settings.set("interfaces", "lo")?)?;
    /// let rank = |rank| Communicator::join(&id, rank, 2, &settings)?.barrier();
    /// std::thread::scope(|threads| {
    ///     threads.spawn(|| rank(1).unwrap());
    ///     rank(0)
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn join(id: &UniqueId, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        tutti_core::Communicator::join(&id.0, rank, size, &settings.0).map(Self)
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by their rank here.
    /// Every rank must call it; one that gives no colour gets no communicator.
    ///
    /// ```
    /// tutti_ccl::threads(4, &tutti_ccl::Settings::load()?, |comm| {
    ///     let row = comm.split(Some(comm.rank() as u32 / 2), 0)?.expect("a colour was given");
    ///     assert_eq!((row.rank(), row.size()), (comm.rank() % 2, 2));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        Ok(self.0.split(color, key)?.map(Self))
    }

    /// Makes a communicator of all ranks but the `excluded`, in the same order. Those ranks call it, with the same
    /// list, and the excluded ones do not. This communicator may have failed, and is left as it is.
    ///
    /// It fails if a rank that is not excluded does not come, or if the ranks that cannot be reached are so many that
    /// they might be going on as the job themselves.
    ///
    /// ```
    /// tutti_ccl::threads(3, &tutti_ccl::Settings::load()?, |comm| {
    ///     if comm.rank() != 1 {
    ///         let rest = comm.shrink(&[1])?;
    ///         assert_eq!((rest.rank(), rest.size()), (comm.rank() / 2, 2));
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.0.shrink(excluded).map(Self)
    }

    /// Gives this communicator up, and makes one of all ranks that do the same, in the same order. The survivors find
    /// each other, and each gets the same list of their ranks in this communicator.
    ///
    /// A rank that dies meanwhile may be in the list, and then fails the first call that needs it. A rank that was left
    /// out, or is cut off from the greater part of the job, gets an error.
    ///
    /// ```
    /// tutti_ccl::threads(3, &tutti_ccl::Settings::load()?, |comm| {
    ///     if comm.rank() != 0 && comm.barrier().is_err() {
    ///         let (rest, survivors) = comm.recover()?;
    ///         assert_eq!(survivors, [1, 2]);
    ///         rest.barrier()?;
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn recover(&self) -> Result<(Self, Vec<usize>)> {
        self.0.recover().map(|(comm, survivors)| (Self(comm), survivors))
    }

    /// Makes a communicator of `size` ranks, in which those of this one keep their numbers. All of them call it, and at
    /// least one gives the `id` with which the new ranks [join](Self::join). This communicator is left as it is.
    ///
    /// ```
    /// use tutti_ccl::{Communicator, Settings, UniqueId};
    ///
    /// let mut settings = Settings::load()?;
    /// let id = UniqueId::generate(settings.set("interfaces", "lo")?)?;
    /// std::thread::scope(|threads| {
    ///     threads.spawn(|| Communicator::join(&id, 2, 3, &settings).unwrap().barrier().unwrap());
    ///     tutti_ccl::threads(2, &settings, |comm| comm.grow(3, (comm.rank() == 0).then_some(&id))?.barrier())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn grow(&self, size: usize, id: Option<&UniqueId>) -> Result<Self> {
        self.0.grow(size, id.map(|id| id.0)).map(Self)
    }

    /// Gives the communicator a name of at most 1,000 bytes, which this rank's errors, its metrics and `tutti status` use.
    pub fn set_name(&self, name: &str) -> Result<()> {
        self.0.set_name(name)
    }

    /// The ranks, by how long each has kept others waiting in any communicator of the job. Slow ranks come first.
    ///
    /// It is not a collective. It asks one rank on each host, so in a large job call it on one rank only. The ranks of
    /// a host that does not answer are left out.
    ///
    /// ```
    /// tutti_ccl::threads(2, &tutti_ccl::Settings::load()?, |comm| {
    ///     comm.barrier()?;
    ///     for straggler in comm.stragglers()?.iter().filter(|it| it.is_slow) {
    ///         println!("rank {} has cost {:?}", straggler.rank, straggler.delayed_others);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn stragglers(&self) -> Result<Vec<Straggler>> {
        self.0.stragglers()
    }

    /// Fails this communicator's calls, present and future, and those of other ranks that need this one. Any thread may
    /// call it. It waits for no other rank, and on return nothing touches the buffers of any call.
    pub fn abort(&self) {
        self.0.abort();
    }

    /// Why this communicator has failed, if it has. It also finds out, without a call, that another rank has died or
    /// aborted.
    pub fn error(&self) -> Option<Error> {
        self.0.error()
    }

    /// Sends `data` to rank `to`. Messages with the same sender and tag arrive in order.
    ///
    /// It may wait until the message is being received. So put the halves of an exchange, or of a message to oneself,
    /// in one [`group`](crate::group).
    pub fn send<T: Element>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.run(Call::send(data, to, tag)).map(drop)
    }

    /// Receives a message into the start of `data`, which must have room for it. `None` for `from` or `tag` takes any.
    ///
    /// ```
    /// tutti_ccl::threads(2, &tutti_ccl::Settings::load()?, |comm| {
    ///     if comm.rank() == 1 {
    ///         return comm.send(b"hello", 0, 7);
    ///     }
    ///     let mut room = [0_u8; 64];
    ///     let status = comm.receive(&mut room, None, None)?;
    ///     assert_eq!((status.source, status.tag, &room[..status.count]), (1, 7, b"hello".as_slice()));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn receive<T: Element>(
        &self,
        data: &mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Status> {
        self.run(Call::receive(data, from, tag))
    }

    /// An [`alltoallv`](Self::alltoallv) in which only the senders know the counts, as when tokens go to their experts.
    ///
    /// `input` has a block for each rank, with these `counts`. It returns the blocks that have come, and their counts.
    ///
    /// ```
    /// tutti_ccl::threads(2, &tutti_ccl::Settings::load()?, |comm| {
    ///     let counts = [[1, 2], [0, 3]][comm.rank()];
    ///     let (output, received) = comm.alltoall_counted(&[comm.rank() as i32; 3], &counts)?;
    ///     assert_eq!(received, [[1, 0], [2, 3]][comm.rank()]);
    ///     assert_eq!(output, [&[0][..], &[0, 0, 1, 1, 1]][comm.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    pub fn alltoall_counted<T: Element>(&self, input: &[T], counts: &[usize]) -> Result<(Vec<T>, Vec<usize>)> {
        let mut exchanged = Counts::new(&self.0, counts, input.len())?;
        // SAFETY: the call's buffers are in `exchanged`.
        unsafe { self.0.run(&exchanged.exchange()) }?;
        let (mut output, received) = exchanged.into_output(&self.0, |total| {
            let mut output = Vec::new();
            output.try_reserve_exact(total).ok()?;
            // SAFETY: all zeros is a value of every element type.
            output.resize(total, unsafe { std::mem::zeroed::<T>() });
            Some(output)
        })?;
        self.alltoallv(input, counts, &mut output[..], &received).map(|()| (output, received))
    }

    /// Makes a call and waits until it is complete. The status says something only about a receive.
    #[inline]
    pub fn run(&self, call: Call<'_>) -> Result<Status> {
        match call.kind {
            Kind::Collective(shape) => {
                let call = shape.bind(&self.0)?;
                // SAFETY: `bind` has checked the lengths, and the buffers are borrowed until this function returns.
                unsafe { self.0.run(&call) }.map(|()| Status::default())
            }
            // SAFETY: the buffer is borrowed until this function returns, which is after the wait.
            Kind::Message(work) => unsafe { self.0.run_message(&work) },
        }
    }

    pub(crate) fn work(&self, call: Call<'_>) -> Result<Work> {
        call.kind.bind(&self.0)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Communicator").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

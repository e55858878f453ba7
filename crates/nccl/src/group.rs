//! Groups: a thread's calls, held back until the outermost end and then driven together.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock};
use std::thread;

use tutti_runtime::{Communicator, Drive, Error, ErrorKind, Work, wait_all};

use crate::handle::Comm;
use crate::result::{Code, Result, export, misuse};

/// Groups open in any thread. A thread-local costs a call in a shared library, so collectives look here first.
/// Relaxed order is enough: a thread cares only about its own groups, and sees its own updates.
static OPEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

/// Waits for the other ranks, and gives the communicator unless this rank asked for none.
pub type Meeting = Box<dyn FnOnce() -> Result<Option<Communicator>> + Send>;

/// Something that a group can hold back.
pub enum Item {
    /// Fills in a communicator. A split names its parent.
    Setup(Arc<Comm>, Meeting, Option<Arc<Comm>>),
    /// Communication whose arguments have been checked, and whose buffers stay valid until it is complete.
    Work(Arc<Comm>, Work),
}

#[derive(Default)]
struct Group {
    /// How many groups are open inside the outermost.
    nested: usize,
    items: Vec<Item>,
    /// The first call that was refused.
    refusal: Option<Error>,
}

/// Whether this thread is in a group.
#[inline(always)]
pub fn is_open() -> bool {
    #[cold]
    #[inline(never)]
    fn in_this_thread() -> bool {
        GROUP.with_borrow(Option::is_some)
    }
    OPEN.load(Ordering::Relaxed) != 0 && in_this_thread()
}

/// Runs the items now, or holds them back if this thread is in a group. A refused call spoils its group.
pub fn submit(items: Result<impl IntoIterator<Item = Item>>) -> Result<()> {
    if !is_open() {
        return complete(items?.into_iter().collect());
    }
    GROUP.with_borrow_mut(|group| {
        let group = group.get_or_insert_default();
        group.items.extend(items.inspect_err(|error| _ = group.refusal.get_or_insert(error.clone()))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    export(|| {
        GROUP.with_borrow_mut(|group| match group {
            Some(group) => group.nested += 1,
            None => {
                OPEN.fetch_add(1, Ordering::Relaxed);
                *group = Some(Group::default());
            }
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    export(|| {
        let mut group = GROUP.take().ok_or_else(|| misuse("ncclGroupEnd has no matching ncclGroupStart"))?;
        if group.nested > 0 {
            group.nested -= 1;
            GROUP.set(Some(group));
            return Ok(());
        }
        OPEN.fetch_sub(1, Ordering::Relaxed);
        match group.refusal {
            Some(error) => Err(abandon(&group.items, error)),
            None => complete(group.items),
        }
    })
}

/// Marks the communicators that will now never be made.
fn abandon(items: &[Item], error: Error) -> Error {
    for item in items {
        if let Item::Setup(comm, ..) = item {
            let _ = comm.settle(Err(error.clone()));
        }
    }
    error
}

fn complete(items: Vec<Item>) -> Result<()> {
    if items.iter().any(|item| matches!(item, Item::Setup(..)))
        && items.iter().any(|item| matches!(item, Item::Work(..)))
    {
        return Err(abandon(&items, misuse("a group cannot both create communicators and communicate")));
    }
    let (mut setups, mut works) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for item in items {
        match item {
            Item::Setup(comm, meeting, parent) => {
                setups.entry(Arc::as_ptr(parent.as_ref().unwrap_or(&comm))).or_default().push((comm, meeting));
            }
            Item::Work(comm, work) => works.push((comm, work)),
        }
    }
    if setups.is_empty() { communicate(works) } else { set_up(setups.into_values().collect()) }
}

/// Each meeting blocks until its other ranks come, which may be in this very group, so each series gets a thread.
/// The splits of one parent are one series, since all its ranks must make them in the same order.
fn set_up(mut setups: Vec<Vec<(Arc<Comm>, Meeting)>>) -> Result<()> {
    let meet = |series: Vec<(Arc<Comm>, Meeting)>, shortage: Option<Error>| {
        let outcomes = series.into_iter().map(|(comm, meeting)| {
            shortage.clone().map_or_else(meeting, Err).transpose().map_or(Ok(()), |made| comm.settle(made))
        });
        outcomes.reduce(Result::and).unwrap_or(Ok(()))
    };
    if setups.len() == 1 {
        return meet(setups.remove(0), None);
    }
    // No meeting begins until all have their threads, or it would wait for one that never comes.
    let shortage = &RwLock::new(None::<Error>);
    thread::scope(|scope| {
        let mut gate = shortage.write().expect("nothing has held the lock yet");
        let mut threads = Vec::new();
        for series in setups {
            let kept: Vec<_> = series.iter().map(|(comm, _)| Arc::clone(comm)).collect();
            let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                let shortage = shortage.read().expect("the gate is opened without a panic").clone();
                meet(series, shortage)
            });
            match spawned {
                Ok(thread) => threads.push(thread),
                Err(cause) => {
                    let error = Error::new(ErrorKind::System, format!("cannot start a thread for a rank: {cause}"));
                    kept.iter().for_each(|comm| *gate = comm.settle(Err(error.clone())).err());
                }
            }
        }
        let outcome = gate.clone().map_or(Ok(()), Err);
        drop(gate);
        let joined =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        joined.fold(outcome, Result::and)
    })
}

fn communicate(works: Vec<(Arc<Comm>, Work)>) -> Result<()> {
    pair_messages_to_self(&works)?;
    let mut requests = Vec::with_capacity(works.len());
    let mut outcome = Ok(());
    // Peers may be waiting for any of these, so one failed communicator does not hold back the others' calls.
    for (comm, work) in works {
        // SAFETY: the buffers are valid until the call is complete, and nothing returns before `wait_all` has.
        let started = comm.communicator().and_then(|communicator| unsafe { communicator.start(work, Drive::Caller) });
        outcome = outcome.and(started.map(|request| requests.push(request)));
    }
    outcome.and(wait_all(&requests))
}

/// Only this group could hold the other half of a message to oneself, so a lone half would wait until the timeout.
fn pair_messages_to_self(works: &[(Arc<Comm>, Work)]) -> Result<()> {
    let (mut senders, mut receivers) = (Vec::new(), Vec::new());
    for (comm, work) in works {
        let rank = comm.communicator()?.rank();
        match work {
            Work::Send(message) if message.to == rank => senders.push(Arc::as_ptr(comm)),
            Work::Receive(message) if message.from == Some(rank) => receivers.push(Arc::as_ptr(comm)),
            _ => {}
        }
    }
    senders.sort_unstable();
    receivers.sort_unstable();
    if senders != receivers {
        return Err(misuse("a rank's send to itself and the matching receive must be in the same group"));
    }
    Ok(())
}

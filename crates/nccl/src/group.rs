//! Groups: a thread's calls, held back until the outermost end.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering};

use tutti_core::Error;

use crate::config::Simulation;
use crate::result::{Code, Progress, Result, export, misuse, required};
use crate::setup::{self, Setup};
use crate::task::Task;
use crate::{estimate, launch};

/// Groups open in any thread. A thread-local costs a call in a shared library, so collectives look here first.
/// Relaxed order is enough: a thread cares only about its own groups, and sees its own updates.
static OPEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub struct Group {
    /// How many groups are open inside the outermost.
    nested: usize,
    pub setups: Vec<Setup>,
    pub tasks: Vec<Task>,
    /// The first call that was refused.
    refusal: Option<Error>,
}

impl Group {
    fn refuse(&self, error: Error) -> Error {
        setup::abandon(self.setups.iter().map(|setup| &setup.comm), error)
    }

    fn complete(self) -> Result<Progress> {
        match (self.setups.is_empty(), self.tasks.is_empty()) {
            (true, _) => launch::run(self.tasks).map(|()| Progress::Complete),
            (_, true) => setup::run(self.setups),
            _ => Err(self.refuse(misuse("a group cannot both create communicators and communicate"))),
        }
    }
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

/// Lets a call `add` to this thread's group, or else to one of its own that runs now. If a call is refused, its whole
/// group fails.
pub fn submit(add: impl FnOnce(&mut Group) -> Result<()>) -> Result<Progress> {
    if !is_open() {
        let mut alone = Group::default();
        add(&mut alone)?;
        return alone.complete();
    }
    GROUP.with_borrow_mut(|group| {
        let group = group.get_or_insert_default();
        add(group).inspect_err(|error| _ = group.refusal.get_or_insert(error.clone()))?;
        Ok(Progress::Complete)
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

/// Ends a group, and gives what it holds if it is the outermost.
fn end() -> Result<Option<Group>> {
    let mut group = GROUP.take().ok_or_else(|| misuse("ncclGroupEnd has no matching ncclGroupStart"))?;
    if group.nested > 0 {
        group.nested -= 1;
        GROUP.set(Some(group));
        return Ok(None);
    }
    OPEN.fetch_sub(1, Ordering::Relaxed);
    match group.refusal.take() {
        Some(error) => Err(group.refuse(error)),
        None => Ok(Some(group)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    export(|| end()?.map_or(Ok(Progress::Complete), Group::complete))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(simulation: Option<&mut Simulation>) -> Code {
    export(|| {
        let Some(group) = end()? else { return Ok(()) };
        if !group.setups.is_empty() {
            return Err(group.refuse(misuse("a group that creates communicators cannot be simulated")));
        }
        let simulation = required(simulation, "simInfo")?;
        simulation.check()?;
        simulation.microseconds = estimate::microseconds(&group.tasks)? as f32;
        Ok(())
    })
}

//! The inspector thread. It sleeps until another rank or `tutti status` asks this process for its stacks or for a survey.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use tutti_settings::{Level, Settings};
use tutti_sys::error::Result;
use tutti_sys::fork::Singleton;
use tutti_sys::text::plain;
use tutti_sys::thread::{spawn, unpoisoned};
use tutti_transport::context::ProcessContext;
use tutti_transport::shm::arena::Allocation;

use crate::group::Group;
use crate::health::process_block::{Identity, ProcessBlock, Request, Stacks};
use crate::health::report::ProcessReport;
use crate::survey::survey;

/// Stacks are taken no more often than this, however many ranks ask.
const STACKS_PAUSE: Duration = Duration::from_millis(500);

static TAKE_STACKS: OnceLock<fn() -> Option<Stacks>> = OnceLock::new();

/// For a front end whose language can say where the program's threads are. `take` must return within a second, whatever
/// those threads are doing.
pub fn provide_stacks(take: fn() -> Option<Stacks>) {
    TAKE_STACKS.get_or_init(|| take);
}

/// What the inspector publishes: how many requests the survey answers, and the reports.
pub type Survey = (u32, Vec<ProcessReport>);

/// The thread, which ends when this is dropped.
pub struct Inspector {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    process_context: Arc<ProcessContext>,
    identity: Identity,
    /// Whether warnings are wanted.
    warns: bool,
    groups: Mutex<Vec<Weak<Group>>>,
    is_stopped: AtomicBool,
}

/// What the thread keeps from one request to the next.
#[derive(Default)]
struct Kept {
    stacks: Option<Allocation>,
    survey: Option<Allocation>,
    logged: Stacks,
}

/// This process, as an operator would name it.
pub fn identity(settings: &Settings) -> Identity {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let program = std::fs::read("/proc/self/comm").unwrap_or_default();
    Identity {
        host: settings.host_id.as_ref().map_or(host.clone(), |host_id| format!("{host}/{host_id}")),
        pid: std::process::id(),
        program: String::from_utf8_lossy(&program).trim_end().into(),
        has_stacks: TAKE_STACKS.get().is_some(),
    }
}

impl Inspector {
    /// The one that this process's communicators share. Its surveys include `group` for as long as that exists.
    pub fn adding(group: &Arc<Group>, settings: &Settings) -> Result<Arc<Self>> {
        let process_context = &group.origin.process_context;
        static CURRENT: Singleton<Inspector> = Singleton::new();
        let this = CURRENT.get_or_create(|| {
            let shared = Arc::new(Shared {
                process_context: process_context.clone(),
                identity: identity(settings),
                warns: settings.log >= Level::Warn,
                groups: Mutex::default(),
                is_stopped: AtomicBool::new(false),
            });
            shared.process_block().identity.write(&process_context.memory, &mut None, &shared.identity)?;
            let served = shared.clone();
            Ok(Self { shared, thread: Some(spawn("tutti-inspector", move || served.serve())?) })
        })?;
        let mut groups = unpoisoned(this.shared.groups.lock());
        if groups.len() == groups.capacity() {
            groups.retain(|group| group.strong_count() > 0);
        }
        groups.push(Arc::downgrade(group));
        drop(groups);
        Ok(this)
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::Release);
        self.shared.process_block().notifier.notify();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn process_block(&self) -> &ProcessBlock {
        ProcessBlock::of(&self.process_context.memory.own.arena)
    }

    fn serve(&self) {
        let process_block = self.process_block();
        let mut kept = Kept::default();
        loop {
            let sleeper = process_block.notifier.prepare([]);
            if self.is_stopped.load(Ordering::Acquire) {
                return;
            }
            let requests = process_block.requests.swap(0, Ordering::AcqRel);
            let asks = |request: Request| requests & request as u32 != 0;
            if asks(Request::Stacks) || asks(Request::LoggedStacks) {
                self.publish_stacks(&mut kept, asks(Request::LoggedStacks));
            }
            if asks(Request::Survey) || asks(Request::SurveyWithStacks) {
                self.publish_survey(&mut kept, asks(Request::SurveyWithStacks));
            }
            sleeper.sleep(Duration::from_secs(3600));
        }
    }

    fn publish_stacks(&self, kept: &mut Kept, is_logged: bool) {
        let memory = &self.process_context.memory;
        let process_block = self.process_block();
        // A launcher may end this process at any moment, so stacks that are at hand are logged without taking new ones.
        let is_fresh = is_logged || process_block.stacks.age().is_some_and(|age| age < STACKS_PAUSE);
        let stacks = process_block.fresh_stacks(&memory.own.arena).filter(|_| is_fresh).or_else(|| {
            let stacks = TAKE_STACKS.get()?()?;
            // Without room for them, the others do without.
            let _ = process_block.stacks.write(memory, &mut kept.stacks, &stacks);
            Some(stacks)
        });
        if let Some(stacks) = stacks.filter(|it| is_logged && self.warns && it.summary != kept.logged.summary) {
            let Identity { host, pid, .. } = &self.identity;
            let rank = self.groups().last().map_or(0, |group| group.origin.lineage.rank);
            Level::Warn.write(format_args!(
                "rank {rank} (process {pid} on host {}) is keeping others waiting. Its threads are at:\n{}",
                plain(host),
                stacks.text.trim_end()
            ));
            kept.logged = stacks;
        }
    }

    /// The groups that this process has not left, the largest last.
    fn groups(&self) -> Vec<Arc<Group>> {
        let mut groups = Vec::from_iter(unpoisoned(self.groups.lock()).iter().filter_map(Weak::upgrade));
        groups.retain(|group| !group.shm.own().is_out());
        groups.sort_by_key(|group| group.size);
        groups
    }

    fn publish_survey(&self, kept: &mut Kept, with_stacks: bool) {
        let process_block = self.process_block();
        let asked = process_block.surveys_asked.load(Ordering::Acquire);
        let largest: HashMap<_, _> = self.groups().into_iter().map(|group| (group.origin.lineage.job, group)).collect();
        let is_cancelled = || self.is_stopped.load(Ordering::Acquire);
        let reports = largest.into_values().flat_map(|group| survey(&group, with_stacks, is_cancelled)).collect();
        let survey: Survey = (asked, reports);
        // If there is no room, whoever asked shows those ranks as not answering.
        let _ = process_block.survey.write(&self.process_context.memory, &mut kept.survey, &survey);
    }
}

//! Makes a communicator of the survivors of another, with no help from its engine or from any one rank.
//!
//! Who goes on is decided by a [`tutti_control::Agreement`]. If the communicator spans hosts, the failure detector's
//! thread drives that. Otherwise the caller does.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tutti_control::{Agreement, Decision, Hosts, Knowledge, Output, RankSet, Request, Wish};
use tutti_plan::Rank;
use tutti_settings::Level;
use tutti_sys::clock::Stopwatch;
use tutti_sys::error::{Error, Report, Result, list};

use crate::group::Group;
use crate::health::ballot_box::BallotBox;
use crate::health::status_block::HasStatusBlock;
use crate::split::{SURVIVING, Split};

/// What a rank keeps from one shrink of a communicator to the next. It must be dropped before the group.
#[derive(Default)]
pub struct ShrinkState {
    /// Present if all members are on this host.
    local: Option<(Agreement, BallotBox, Stopwatch)>,
    /// The decision of the last shrink that has succeeded.
    last: Option<Decision>,
    /// The offset and id of this rank's status block in each communicator that comes of a shrink.
    successors: Vec<[u32; 2]>,
    /// Its part in the next of those. It outlasts a call that fails, since the others may have counted this rank in.
    next: Option<Split>,
    /// Why that call failed.
    failure: Option<Error>,
}

impl Drop for ShrinkState {
    fn drop(&mut self) {
        if let (Some(split), Some(error)) = (self.next.take(), &self.failure) {
            split.abandon(error);
        }
    }
}

/// One rank's part in one shrink.
pub struct Shrink<'a> {
    pub parent: &'a Group,
    pub request: Request,
    /// When the ranks that have not come are first named, if there is no timeout.
    pub first_warning: Option<Duration>,
    pub endpoints: usize,
    /// Why the caller wants no more of this, once it does not.
    pub interruption: &'a dyn Fn() -> Option<Error>,
}

/// What one look at the agreement has found.
enum Progress {
    Ended(Result<Decision, Report>),
    /// How long to sleep, and the ranks that are late if this one leads.
    Waiting(Duration, Vec<Rank>),
}

impl Shrink<'_> {
    /// Returns the new group, unless this rank is alone in it, and each survivor's old rank.
    pub fn run(self, state: &mut ShrinkState) -> Result<(Option<Group>, Vec<Rank>)> {
        let parent = self.parent;
        if let (Wish::Without(excluded), Some(last)) = (&self.request.wish, &state.last)
            && let Some(rank) = RankSet::all(parent.size).without(excluded).without(&last.members).first()
        {
            return Err(Error::argument(format!("shrink: rank {rank} was excluded before, and so must be again")));
        }
        if state.next.is_none() {
            let turn = state.successors.len() as u32 + 1;
            let split = Split::begin(parent, turn.into(), SURVIVING, 0, self.endpoints, parent.origin.epoch + turn)?;
            let successors = [&state.successors[..], &[[split.info.status_block, split.info.id]]].concat();
            parent.shm.publish(&parent.status_block().successors, &successors)?;
            state.successors = successors;
            state.next = Some(split);
        }
        let outcome = if parent.remote.is_some() { self.agree_across_hosts() } else { self.agree_on_this_host(state) };
        let decision = outcome.inspect_err(|error| state.failure = Some(error.clone()))?;

        let survivors = Vec::from_iter(decision.members.iter());
        let successor = |rank| {
            let member = parent.member(rank).expect("it is on this host");
            let all = member.process.arena.published(member.status_block().successors.load(Ordering::Acquire));
            all.map(|all: Vec<[u32; 2]>| all[decision.instance as usize]).expect("it published that before its call")
        };
        let group = state.next.take().expect("it was made above").finish(parent, &survivors, successor);
        state.last = Some(decision);
        Ok((group, survivors))
    }

    fn agree_across_hosts(&self) -> Result<Decision> {
        let context_id = self.parent.shm.context_id;
        let detector = &self.parent.remote().job.failure_detector;
        detector.with(|known| known.shrink(context_id, self.request.clone()));
        let mut seen = Vec::new();
        self.wait(|interruption| {
            let ballots = self.parent.shm.neighbours().map(|it| it.status_block().ballot.load(Ordering::Acquire));
            let ballots = Vec::from_iter(ballots.chain([interruption.is_some().into()]));
            let progress = detector.with(|known| {
                if let Some(error) = interruption {
                    known.give_up(context_id, error.report());
                }
                let waiting = Progress::Waiting(Stopwatch::LONGEST_SLEEP, known.awaited(context_id));
                known.take_shrunk(context_id).map_or(waiting, Progress::Ended)
            });
            // A new ballot on this host wakes the caller, and not the detector's thread.
            if ballots != seen {
                seen = ballots;
                detector.wake();
            }
            progress
        })
    }

    fn agree_on_this_host(&self, state: &mut ShrinkState) -> Result<Decision> {
        let parent = self.parent;
        let (agreement, ballot_box, stopwatch) = state.local.get_or_insert_with(|| {
            let agreement = Agreement::new(parent.rank, Arc::new(Hosts::new(parent.hosts())));
            (agreement, BallotBox::new(&parent.shm), Stopwatch::start())
        });
        agreement.begin(self.request.clone(), stopwatch.elapsed());
        self.wait(|interruption| {
            if let Some(error) = interruption {
                agreement.give_up(error.report());
            }
            let now = stopwatch.elapsed();
            let wake = agreement.tick(now, Knowledge::default(), &&*ballot_box);
            while let Some(output) = agreement.poll() {
                match output {
                    Output::Publish(ballot) => {
                        if let Err(error) = ballot_box.publish(&ballot) {
                            agreement.give_up(error.report());
                        }
                    }
                    Output::Finish(outcome) => return Progress::Ended(outcome),
                    // Those are for other hosts.
                    Output::Send(..) | Output::Announce(_) | Output::Remember(_) => {}
                }
            }
            Progress::Waiting(wake.unwrap_or(now) - now, agreement.awaited())
        })
    }

    /// Calls `look` whenever this rank is woken, until the agreement has ended.
    fn wait(&self, mut look: impl FnMut(Option<Error>) -> Progress) -> Result<Decision> {
        let parent = self.parent;
        let mut stopwatch = Stopwatch::start();
        let mut warning = self.first_warning;
        loop {
            let sleeper = parent.shm.memory.notifier().prepare([&parent.status_block().presence.sleeping_flag]);
            let (pause, late) = match look((self.interruption)()) {
                Progress::Ended(outcome) => return Ok(outcome?),
                Progress::Waiting(pause, late) => (pause, late),
            };
            if let Some(waited) = warning.filter(|&waited| stopwatch.elapsed() >= waited && !late.is_empty()) {
                let rank = parent.rank;
                let names = list(late.iter().map(|rank| format!("rank {rank}")));
                Level::Warn
                    .write(format_args!("rank {rank} has waited {waited:?} for {names} to shrink; it goes on waiting"));
                warning = Some(2 * waited);
            }
            sleeper.sleep(pause);
        }
    }
}

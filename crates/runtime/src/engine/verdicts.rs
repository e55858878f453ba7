//! Ends [trials](crate::transfer::trials) without making any rank wait.
//!
//! Each rank publishes its readings. At its later calls it looks for those of the other ranks on its host, and takes
//! the verdict once it has them all. Ranks need not change methods at the same call, since a method changes no
//! protocol.

use crate::transfer::trials::Trial;
use tutti_settings::Level;
use tutti_sys::error::Result;
use tutti_transport::shm::directory::SharedRecord;

use super::readings::{Published, Readings};
use crate::group::Group;
use crate::policy::Policy;

/// A trial that has ended on this rank.
struct Awaited {
    trial: usize,
    number: u64,
    /// The latest of each reading among the first `heard` members.
    readings: Vec<u64>,
    heard: usize,
}

#[derive(Default)]
pub struct Verdicts {
    /// How many trials have ended, which is the same on all ranks after the same call.
    ended: u64,
    awaited: Vec<Awaited>,
}

impl Verdicts {
    /// Publishes the readings of the trial with that index.
    #[cold]
    pub fn publish(&mut self, trial: usize, readings: Vec<u64>, group: &Group) -> Result<()> {
        self.ended += 1;
        group.shm.own_shared_record::<Readings>(SharedRecord::Readings)?.publish(self.ended, &readings);
        self.awaited.retain(|awaited| awaited.trial != trial);
        self.awaited.push(Awaited { trial, number: self.ended, readings, heard: 0 });
        Ok(())
    }

    #[inline(always)]
    pub fn are_awaited(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Concludes the trials whose readings are all there.
    #[cold]
    pub fn collect(&mut self, trials: &mut [Trial], policy: &Policy, group: &Group) {
        self.awaited.retain_mut(|awaited| {
            for member in &group.shm.members[awaited.heard..] {
                match group
                    .shm
                    .shared_record::<Readings>(member.rank, SharedRecord::Readings)
                    .map_or(Published::NotYet, |it| it.read(awaited.number))
                {
                    Published::NotYet => return true,
                    Published::Overwritten => return false,
                    Published::Readings(theirs) => {
                        awaited.readings.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours = theirs.max(*ours));
                    }
                }
                awaited.heard += 1;
            }
            conclude(&mut trials[awaited.trial], &awaited.readings, policy);
            false
        });
    }
}

fn conclude(trial: &mut Trial, readings: &[u64], policy: &Policy) {
    let scores = trial.conclude(readings);
    if policy.settings.log >= Level::Debug && policy.rank_info.rank == 0 {
        let scores = Vec::from_iter(scores.iter().map(|&((method, streams), time)| {
            format!("{method:?}{} {:.2} us", if streams { " streaming" } else { "" }, time as f64 / 1e3)
        }))
        .join(", ");
        let collective = trial.collective;
        let bytes = 1u64 << trial.class;
        let method = trial.best.0;
        let output = if trial.best.1 { " and streams its output" } else { "" };
        let line = format!("{collective} from {bytes} bytes copies {method:?}{output}, by measure: {scores}");
        policy.settings.log(Level::Debug, format_args!("{}", line.to_lowercase()));
    }
}

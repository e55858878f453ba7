//! Sorts the reports of processes into jobs and communicators.

use std::collections::{BTreeMap, BTreeSet};

use tutti_runtime::Straggler;
use tutti_runtime::inspect::{Activity, Delays, ProcessReport, RankReport};

/// One rank of one communicator.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub process: &'a ProcessReport,
    pub rank: &'a RankReport,
}

/// The ranks of one communicator that have been heard of. There is at least one.
pub struct Communicator<'a> {
    pub members: BTreeMap<u32, Member<'a>>,
}

pub struct Job<'a> {
    pub id: u64,
    /// The one that was made at start-up comes first.
    pub communicators: Vec<Communicator<'a>>,
    /// Each rank's process.
    pub processes: BTreeMap<u32, &'a ProcessReport>,
    pub stragglers: Vec<Straggler>,
}

/// How jobs and communicators are named.
pub fn short_id(id: u64) -> String {
    format!("{:08x}", id >> 32)
}

impl<'a> Member<'a> {
    /// The kinds of memory on which the rank has done anything, with a word for each.
    pub fn activities(self) -> impl Iterator<Item = (&'static str, &'a Activity)> {
        [("", &self.rank.host), ("device: ", &self.rank.device)].into_iter().filter(|(_, it)| it.is_used())
    }

    pub fn state(self) -> &'static str {
        match () {
            () if self.process.has_died => "dead",
            () if self.process.is_stopped => "stopped",
            () if self.rank.is_shrinking => "shrinking",
            () if self.rank.error.is_some() => "failed",
            () if self.activities().any(|(_, it)| it.waited.is_some()) => "waiting",
            () if self.activities().any(|(_, it)| it.is_running) => "calling",
            () => "outside",
        }
    }

    /// Another communicator in which the rank is waiting.
    pub fn waits_elsewhere(self) -> Option<&'a RankReport> {
        let is_same_rank = |other: &&RankReport| (other.job, other.job_rank) == (self.rank.job, self.rank.job_rank);
        let mut others = self.process.ranks.iter().filter(is_same_rank);
        others.find(|&rank| Member { rank, ..self }.state() == "waiting")
    }
}

impl<'a> Communicator<'a> {
    /// For what all its ranks say alike.
    pub fn any_rank(&self) -> &'a RankReport {
        self.members.values().next().expect("it has a member").rank
    }

    pub fn name(&self) -> Option<&'a str> {
        self.members.values().find_map(|member| member.rank.name.as_deref())
    }

    /// The ranks that are waited for, and are not seen to wait in this communicator.
    pub fn held_up_by(&self) -> Vec<u32> {
        let activities = self.members.values().filter(|it| it.state() == "waiting").flat_map(|it| it.activities());
        let awaited = activities.flat_map(|(_, activity)| &activity.awaited).filter_map(|&(peer, _)| peer);
        let is_late = |peer: &u32| self.members.get(peer).is_none_or(|member| member.state() != "waiting");
        BTreeSet::from_iter(awaited.filter(is_late)).into_iter().collect()
    }
}

impl<'a> Job<'a> {
    pub fn all(reports: &'a [ProcessReport]) -> Vec<Self> {
        let mut jobs = BTreeMap::<_, BTreeMap<_, BTreeMap<_, _>>>::new();
        for process in reports {
            for rank in &process.ranks {
                let key = (rank.communicator != rank.job, rank.communicator);
                jobs.entry(rank.job).or_default().entry(key).or_default().insert(rank.rank, Member { process, rank });
            }
        }
        let job = |(id, communicators): (u64, BTreeMap<_, _>)| {
            Self::new(id, communicators.into_values().map(|members| Communicator { members }).collect())
        };
        jobs.into_iter().map(job).collect()
    }

    fn new(id: u64, mut communicators: Vec<Communicator<'a>>) -> Self {
        communicators.sort_by_key(|it| (it.any_rank().communicator != id, it.name().map(|name| (name.len(), name))));
        let mut delays = Delays::default();
        let mut processes = BTreeMap::new();
        for Member { process, rank } in communicators.iter().flat_map(|it| it.members.values()) {
            delays.add(rank.job_rank as usize, rank.delayed_others, &rank.recent_shares);
            processes.insert(rank.job_rank, *process);
        }
        Self { id, communicators, processes, stragglers: delays.ranking() }
    }
}

//! A job, and what happens to it.

use std::time::Duration;

use fastrand::Rng;

/// What a cut does to the packets that would cross it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Drop,
    /// Only those that leave the hosts of the cut.
    DropOneWay,
    /// A firewall answers with resets.
    Reject,
}

#[derive(Clone, Debug)]
pub enum Fault {
    Kill(u32),
    /// The rank's program ends well.
    Exit(u32),
    /// Its process is stopped for so long.
    Stop(u32, Duration),
    /// All processes are.
    Suspend(Duration),
    /// All ranks of the host go without a packet.
    PowerOff(u32),
    /// Parts these hosts from the rest for so long.
    Cut(Vec<u32>, Filter, Duration),
    /// One of the rank's watches is reset at both ends.
    Reset(u32),
    /// A call of the rank's fails, as after a lost data connection, so that it revokes and recovers.
    Fail(u32),
    /// The even and the odd ranks each make a subgroup. They learn its members over so long.
    Split(Duration),
    /// The rank gives its subgroup up.
    FailSubgroup(u32),
}

/// What may be expected of a run, besides what holds in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Outages that heal in time, resets, suspensions and clean exits. No rank may see an error.
    Harmless,
    /// Kills on a working network. All survivors end in one communicator, unless a death has left no proof.
    Kills,
    /// One cut that never heals. The greater side goes on.
    Partition,
    /// Anything.
    Chaos,
}

/// A fault that a driver could have, or once had. The checks must find each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Bug {
    /// A reset is taken for an orderly close.
    ResetIsDeath,
    /// A rank that leaves says no goodbye on its newest watch.
    LostGoodbye,
    /// A vote is not told to the watchers first.
    UnannouncedVote,
    /// Time during which a process is stopped counts as waiting.
    StoppedTimeCounts,
    /// A watch that has timed out is not dialled again.
    NoRedial,
    /// A death is known only to those who saw it.
    NoGossip,
}

/// One run.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(crate) seed: u64,
    pub(crate) class: Class,
    /// Each rank's host.
    pub(crate) hosts: Vec<u32>,
    pub(crate) timeout: Duration,
    /// A hop takes this, and up to `jitter` more.
    pub(crate) latency: Duration,
    pub(crate) jitter: Duration,
    /// With their times.
    pub(crate) faults: Vec<(Duration, Fault)>,
    /// Whether programs first try to shrink by the list of the ranks that they know to be lost.
    pub(crate) uses_lists: bool,
    /// The longest that a program takes to notice a loss.
    pub(crate) reaction: Duration,
    /// The chance that a rank is killed, stopped or cut off just as it votes.
    pub(crate) risk_of_voting: f64,
    /// The driver's fault, if it is to have one.
    pub bug: Option<Bug>,
}

/// Faults begin when the watches are open.
const START: Duration = Duration::from_secs(2);

pub(crate) fn up_to(random: &mut Rng, limit: Duration) -> Duration {
    limit.mul_f64(random.f64())
}

/// The host of each of 2 to 256 ranks, most often few.
pub(crate) fn layout(random: &mut Rng) -> Vec<u32> {
    let most = match random.u32(0..1000) {
        0..750 => 8,
        750..980 => 16,
        980..999 => 48,
        _ => 256,
    };
    let size = random.u32(2..=most);
    let host_count = random.u32(2..=size);
    let mut hosts = Vec::from_iter((0..size).map(|rank| rank * host_count / size));
    if random.u32(0..3) == 0 {
        random.shuffle(&mut hosts);
    }
    hosts
}

impl Scenario {
    /// The run with this seed.
    pub fn of_seed(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let hosts = layout(random);
        let size = hosts.len() as u32;
        let host_count = hosts.iter().max().map_or(0, |last| last + 1);
        let class = [Class::Harmless, Class::Kills, Class::Partition, Class::Chaos, Class::Chaos][random.usize(0..5)];
        let mut this = Self {
            seed,
            class,
            hosts,
            timeout: Duration::from_secs([10, 12, 20][random.usize(0..3)]),
            latency: Duration::from_micros(50),
            jitter: Duration::from_micros([10, 1000, 20_000][random.usize(0..3)]),
            faults: Vec::new(),
            uses_lists: random.u32(0..4) == 0 && class != Class::Partition,
            reaction: Duration::from_millis([1, 50, 2000][random.usize(0..3)]),
            risk_of_voting: if matches!(class, Class::Kills | Class::Chaos) {
                random.f64() * 1.5 / f64::from(size)
            } else {
                0.0
            },
            bug: None,
        };
        this.add_faults(random, host_count);
        this
    }

    /// `size` ranks, 8 a host, of which one is killed.
    pub fn one_kill(size: u32) -> Self {
        Self {
            seed: 0,
            class: Class::Kills,
            hosts: (0..size).map(|rank| rank / 8).collect(),
            timeout: Duration::from_secs(10),
            latency: Duration::from_micros(50),
            jitter: Duration::ZERO,
            faults: vec![(START, Fault::Kill(size / 2 + 1))],
            uses_lists: false,
            reaction: Duration::ZERO,
            risk_of_voting: 0.0,
            bug: None,
        }
    }

    fn add_faults(&mut self, random: &mut Rng, host_count: u32) {
        let size = self.hosts.len() as u32;
        let timeout = self.timeout;
        let cut = |random: &mut Rng, length| {
            let mut hosts = Vec::from_iter(0..host_count);
            random.shuffle(&mut hosts);
            hosts.truncate(random.usize(1..host_count as usize));
            Fault::Cut(hosts, [Filter::Drop, Filter::DropOneWay, Filter::Reject][random.usize(0..3)], length)
        };
        if self.class == Class::Partition {
            self.faults.push((START, cut(random, Duration::MAX / 4)));
            self.faults
                .extend((0..size).map(|rank| (START + up_to(random, Duration::from_secs(2)), Fault::Fail(rank))));
            return;
        }
        let mut time = START;
        for _ in 0..random.u32(1..=6) {
            let gap =
                [Duration::ZERO, Duration::from_millis(5), Duration::from_secs(1), timeout * 2][random.usize(0..4)];
            time += up_to(random, gap);
            let rank = random.u32(0..size);
            let length = up_to(random, timeout * 3);
            let fault = match (self.class, random.u32(0..10)) {
                (Class::Harmless, 0..4) => {
                    // One outage at a time, since two in a row are one long one.
                    let length = (timeout * 3 / 4).min(length);
                    self.faults.push((time, cut(random, length)));
                    if random.bool() {
                        self.faults.push((time + up_to(random, length), Fault::Suspend(timeout * 2)));
                    }
                    time += timeout * 4;
                    continue;
                }
                (Class::Harmless | Class::Chaos, 4) => Fault::Reset(rank),
                (Class::Harmless | Class::Chaos, 5) => Fault::Suspend(length),
                (Class::Harmless, 6..8) => {
                    let spread = [Duration::from_millis(1), Duration::from_millis(300)][random.usize(0..2)];
                    let leaving = Vec::from_iter((0..size).filter(|_| random.u32(0..4) > 0));
                    self.faults
                        .extend(leaving.into_iter().map(|rank| (time + up_to(random, spread), Fault::Exit(rank))));
                    continue;
                }
                (Class::Harmless, _) => Fault::Exit(rank),
                (Class::Kills, 0) => {
                    let host = self.hosts[rank as usize];
                    let ranks = (0..size).filter(|&rank| self.hosts[rank as usize] == host);
                    self.faults.extend(ranks.map(|rank| (time, Fault::Kill(rank))));
                    continue;
                }
                (Class::Kills, _) | (_, 0..2) => Fault::Kill(rank),
                (_, 2..4) => cut(random, length),
                (_, 6) => Fault::Stop(rank, length),
                (_, 7) if random.bool() => Fault::PowerOff(self.hosts[rank as usize]),
                (_, 7) => Fault::Exit(rank),
                _ => Fault::Fail(rank),
            };
            self.faults.push((time, fault));
        }
        if self.class != Class::Harmless && random.u32(0..4) == 0 {
            let length = up_to(random, Duration::from_secs(2));
            self.faults.push((START - length / 2, Fault::Split(length)));
            self.faults.push((START + up_to(random, length), Fault::FailSubgroup(random.u32(0..size))));
        }
    }
}

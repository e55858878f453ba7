//! A job that starts, and what happens to it meanwhile.

use std::time::Duration;

use fastrand::Rng;

use crate::scenario::{layout, up_to};

#[derive(Clone, Debug)]
pub enum Fault {
    /// The rank's process ends, perhaps before it has come.
    Kill(u32),
    /// It is stopped for so long.
    Stop(u32, Duration),
    /// All processes are.
    Suspend(Duration),
    /// No packet reaches or leaves the host for so long.
    Cut(u32, Duration),
    /// One connection between the host and another is reset.
    Reset(u32),
    /// The relay of the host refuses other relays, as behind a firewall.
    Wall(u32),
}

/// One start-up.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(super) seed: u64,
    /// Each rank's host.
    pub(super) hosts: Vec<u32>,
    pub(super) timeout: Duration,
    /// The ranks come over so long.
    pub(super) spread: Duration,
    /// A hop takes 50 microseconds, and up to this much more.
    pub(super) jitter: Duration,
    /// With their times.
    pub(super) faults: Vec<(Duration, Fault)>,
    /// No rank may get an error.
    pub(super) is_harmless: bool,
}

impl Scenario {
    /// `size` ranks, 8 a host, that all come at once.
    pub fn faultless(size: u32) -> Self {
        Self {
            seed: 0,
            hosts: (0..size).map(|rank| rank / 8).collect(),
            timeout: Duration::from_secs(60),
            spread: Duration::ZERO,
            jitter: Duration::ZERO,
            faults: Vec::new(),
            is_harmless: true,
        }
    }

    /// The start-up with this seed.
    pub fn of_seed(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        // Only a job of many hosts has relays below relays.
        let hosts = if random.u32(0..10) == 0 { Vec::from_iter(0..random.u32(18..64)) } else { layout(random) };
        let timeout = Duration::from_secs(10);
        let spread = Duration::from_millis([0, 20, 1000][random.usize(0..3)]);
        let jitter = Duration::from_micros([10, 1000, 20_000][random.usize(0..3)]);
        let is_harmless = random.u32(0..3) == 0;
        let mut faults = Vec::new();
        // Outages that follow each other add up, so a harmless run has one time for all.
        let span = spread + jitter * 30 + Duration::from_millis(15);
        let common = up_to(random, span);
        for _ in 0..random.u32(1..=3) {
            let rank = random.u32(0..hosts.len() as u32);
            let host = hosts[rank as usize];
            let length = up_to(random, if is_harmless { timeout * 3 / 4 } else { timeout * 3 });
            let fault = match random.u32(0..if is_harmless { 4 } else { 7 }) {
                0 => Fault::Stop(rank, length),
                1 => Fault::Suspend(up_to(random, timeout * 3)),
                2 => Fault::Cut(host, length),
                3 => Fault::Wall(host),
                4 => Fault::Reset(host),
                _ => Fault::Kill(rank),
            };
            faults.push((if is_harmless { common } else { up_to(random, span) }, fault));
        }
        Self { seed, hosts, timeout, spread, jitter, faults, is_harmless }
    }
}

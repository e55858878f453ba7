//! Seeded runs on 2 to 64 ranks with several faults each, which may overlap: kills, stops, suspensions, clean exits,
//! resets, and cuts that heal. A run has a network namespace, in which each host has a loopback address of its own.
//!
//! Ranks recover after every error. No rank may hang or get a wrong sum, no live rank may be called dead, and no two
//! communicators may go on. The ranks that no fault has taken out must finish together if they are a majority.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tutti_runtime::{Communicator, Result, Settings};

use crate::bed::{ip, nft};
use crate::campaign::{chosen, now};
use crate::job::{DONE, KILLED, Launcher, allreduce, as_rank, each, finish, secret, signal, skip};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between two calls, so that many runs can share two processors.
const PAUSE: Duration = Duration::from_millis(50);
const AT_ONCE: usize = 12;

#[derive(Clone, Debug)]
enum Fault {
    Kill(usize),
    Exit(usize),
    /// These ranks are stopped for so long. If they are all, the job is suspended.
    Stop(Vec<usize>, Duration),
    /// A firewall between a host and the rest drops packets for so long, or else answers them with resets.
    Cut(usize, Duration),
    Reset(usize, Duration),
}

/// What a rank writes down. Ranks are named by their first numbers.
#[derive(Debug, Serialize, Deserialize)]
enum Entry {
    Started,
    Failed { at: Duration, blamed: Option<usize>, text: String },
    Recovered { generation: usize, members: Vec<usize> },
    Finished { members: Vec<usize> },
}

/// All that a seed decides.
#[derive(Debug)]
struct Run {
    seed: u64,
    hosts: Vec<usize>,
    /// With their times after the start.
    faults: Vec<(Duration, Fault)>,
}

/// Makes calls until the conductor says that it is over. Returns false if this rank is to exit early.
fn work(comm: &Communicator, members: &[usize], folder: &Path) -> Result<bool> {
    let own = members[comm.rank()];
    for round in 0_u32.. {
        if folder.join(format!("exit {own}")).exists() {
            return Ok(false);
        }
        let mut input = vec![own as u32 * 7 + round; [2, 300, 20_000][round as usize % 3]];
        input[0] = folder.join("over").exists().into();
        let sum = allreduce(comm, &input)?;
        let expected = members.iter().map(|&rank| rank as u32 * 7 + round).sum::<u32>();
        assert!(sum[1..].iter().all(|&it| it == expected), "a wrong sum");
        if sum[0] as usize == members.len() {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    Ok(true)
}

fn take_part(settings: &Settings, folder: &Path) {
    let mut file = std::fs::File::create(folder.join(format!("log {}", settings.rank.unwrap()))).unwrap();
    let mut log = |entry: Entry| file.write_all((serde_json::to_string(&entry).unwrap() + "\n").as_bytes()).unwrap();
    let mut comm = Communicator::from_env(settings).unwrap();
    let mut members = Vec::from_iter(0..comm.size());
    log(Entry::Started);
    for generation in 1.. {
        let failed = |error: tutti_runtime::Error| Entry::Failed {
            at: now(),
            blamed: error.rank().map(|rank| members[rank]),
            text: error.to_string(),
        };
        match work(&comm, &members, folder) {
            Ok(true) => return log(Entry::Finished { members }),
            Ok(false) => return,
            Err(error) => log(failed(error)),
        }
        let Some((rest, kept)) = (0..3).find_map(|_| comm.recover().map_err(|error| log(failed(error))).ok()) else {
            return;
        };
        comm = rest;
        members = kept.iter().map(|&rank| members[rank]).collect();
        log(Entry::Recovered { generation, members: members.clone() });
    }
}

impl Run {
    fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let most = [6, 6, 6, 6, 12, 12, 12, 24, 24, 64][random.usize(0..10)];
        let size = random.usize(2..=most);
        let host_count = random.usize(2..=size.min(16));
        let mut hosts = Vec::from_iter((0..size).map(|rank| rank % host_count));
        if random.bool() {
            hosts.sort_unstable();
        }
        let is_harmless = seed.is_multiple_of(4);
        let mut time = Duration::ZERO;
        let fault = |_| {
            let rank = random.usize(0..size);
            let is_long = !is_harmless && random.u32(0..4) == 0;
            let length = TIMEOUT.mul_f64(if is_long { 1.1 + 0.6 * random.f64() } else { 0.7 * random.f64().powi(2) });
            let fault = match random.u32(0..if is_harmless { 4 } else { 11 }) {
                0 => Fault::Stop(vec![rank], length),
                1 => Fault::Stop((0..size).collect(), TIMEOUT.mul_f64(1.2 * random.f64())),
                2 | 3 => Fault::Cut(hosts[rank], length),
                4 | 5 => Fault::Reset(hosts[rank], length.min(Duration::from_secs(3))),
                6 => Fault::Exit(rank),
                _ => Fault::Kill(rank),
            };
            // Outages that follow each other add up, so those of a harmless run all begin at once.
            time += Duration::from_millis([0, 5, 200, 2000][random.usize(0..4)]).mul_f64(random.f64())
                * u32::from(!is_harmless);
            (time, fault)
        };
        let faults = (0..2 + seed % 3).map(fault).collect();
        Self { seed, hosts, faults }
    }

    /// Whether the faults are all pauses that end in time.
    fn is_harmless(&self) -> bool {
        self.seed.is_multiple_of(4)
    }

    fn is_killed(&self, rank: usize) -> bool {
        self.faults.iter().any(|(_, fault)| matches!(fault, Fault::Kill(victim) if *victim == rank))
    }

    /// Whether the others may go on without `rank`. Outages that overlap may add up to a long one.
    fn may_be_out(&self, rank: usize) -> bool {
        let pauses = self.faults.iter().filter_map(|(time, fault)| match fault {
            Fault::Stop(_, length) | Fault::Cut(_, length) | Fault::Reset(_, length) => Some((*time, *time + *length)),
            _ => None,
        });
        let span =
            pauses.reduce(|all, next| (all.0, all.1.max(next.1))).map_or(Duration::ZERO, |(start, end)| end - start);
        let is_long = span > TIMEOUT * 3 / 4 && !self.is_harmless();
        self.faults.iter().any(|(_, fault)| match fault {
            Fault::Kill(victim) | Fault::Exit(victim) => *victim == rank,
            Fault::Stop(ranks, _) => is_long && *ranks == [rank],
            Fault::Cut(host, _) | Fault::Reset(host, _) => is_long && *host == self.hosts[rank],
        })
    }

    /// Makes one fault, and returns when it is over. `stops` counts the stops that each rank is in.
    fn inflict(&self, number: usize, stops: &Mutex<Vec<i32>>, namespace: &str, pids: &[u32], folder: &Path) {
        let wall = |host: usize, verdict: &str, length| {
            let rule = |inside, outside| {
                format!("add rule ip t{number} in ip {inside} 127.1.{host}.1 ip {outside} != 127.1.{host}.1 {verdict}")
            };
            let chain =
                format!("add table ip t{number}; add chain ip t{number} in {{ type filter hook input priority 0; }}");
            assert!(nft(namespace, &[chain, rule("saddr", "daddr"), rule("daddr", "saddr")].join("; ")));
            std::thread::sleep(length);
            assert!(nft(namespace, &format!("delete table ip t{number}")));
        };
        match &self.faults[number].1 {
            Fault::Kill(rank) => signal(pids[*rank], libc::SIGKILL),
            Fault::Exit(rank) => std::fs::write(folder.join(format!("exit {rank}")), "").unwrap(),
            Fault::Stop(ranks, length) => {
                let count = |change| {
                    let mut stops = stops.lock().unwrap();
                    for &rank in ranks {
                        stops[rank] += change;
                        signal(pids[rank], if stops[rank] > 0 { libc::SIGSTOP } else { libc::SIGCONT });
                    }
                };
                count(1);
                std::thread::sleep(*length);
                count(-1);
            }
            Fault::Cut(host, length) => wall(*host, "drop", *length),
            Fault::Reset(host, length) => wall(*host, "tcp flags & rst == 0 reject with tcp reset", *length),
        }
    }

    /// Returns what went wrong. If the faults were all kills, also how long after the first the last rank had its error.
    fn conduct(&self, test: &str) -> Option<(Vec<String>, Option<Duration>)> {
        let namespace = format!("tutti-{}", &secret()[..13]);
        if !(ip(&format!("netns add {namespace}"))
            && ip(&format!("-n {namespace} link set lo up"))
            && nft(&namespace, "list tables"))
        {
            ip(&format!("netns delete {namespace}"));
            skip("it needs root, iproute2 and nftables");
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let launcher = Launcher::of(test, self.hosts.len());
        let start = |(rank, host): (usize, &usize)| {
            let mut command = launcher.command(rank, &["ip", "netns", "exec", &namespace]);
            command.env("TEST_host_id", host.to_string()).env("TEST_interfaces", format!("127.1.{host}.1"));
            command.env("TEST_folder", folder).spawn().unwrap()
        };
        let ranks = Vec::from_iter(self.hosts.iter().enumerate().map(start));
        let pids = Vec::from_iter(ranks.iter().map(|rank| rank.id()));
        let log = |rank| {
            let text = std::fs::read_to_string(folder.join(format!("log {rank}"))).unwrap_or_default();
            Vec::from_iter(text.lines().filter_map(|line| serde_json::from_str::<Entry>(line).ok()))
        };
        (0..4).any(|_| crate::job::eventually(|| (0..pids.len()).all(|rank| !log(rank).is_empty())));
        std::thread::sleep(4 * PAUSE);
        let stops = Mutex::new(vec![0; pids.len()]);
        let struck = each(self.faults.iter().enumerate(), |(number, (time, _))| {
            std::thread::sleep(*time);
            let struck = now();
            self.inflict(number, &stops, &namespace, &pids, folder);
            struck
        });
        std::thread::sleep(4 * PAUSE);
        std::fs::write(folder.join("over"), "").unwrap();
        let codes = finish(ranks);
        ip(&format!("netns delete {namespace}"));

        let logs = Vec::from_iter((0..pids.len()).map(log));
        let first_error = |log: &Vec<Entry>| {
            log.iter().find_map(|it| if let Entry::Failed { at, .. } = it { Some(*at) } else { None })
        };
        let are_kills = self.faults.iter().all(|(_, fault)| matches!(fault, Fault::Kill(_)));
        let latency = logs.iter().filter_map(first_error).max().filter(|_| are_kills);
        let mut problems = self.judge(&codes, &logs);
        if !problems.is_empty() {
            problems.extend(logs.iter().enumerate().take(12).map(|(rank, log)| format!("rank {rank}: {log:?}")));
        }
        Some((problems, latency.map(|last| last.saturating_sub(*struck.iter().min().unwrap()))))
    }

    fn judge(&self, codes: &[Option<i32>], logs: &[Vec<Entry>]) -> Vec<String> {
        let mut problems = Vec::new();
        let mut generations = BTreeMap::<_, BTreeSet<_>>::new();
        let mut finished = BTreeMap::new();
        for (rank, (&code, log)) in codes.iter().zip(logs).enumerate() {
            if code != DONE && !(code == KILLED && self.is_killed(rank)) {
                problems.push(format!("rank {rank} ended with {code:?}"));
            }
            for entry in log {
                match entry {
                    Entry::Failed { text, .. } if self.is_harmless() => problems.push(format!("no fault, but: {text}")),
                    Entry::Failed { blamed: Some(blamed), text, .. }
                        if !self.is_killed(*blamed) && text.contains("has died") =>
                    {
                        problems.push(format!("rank {blamed} lives, but: {text}"));
                    }
                    Entry::Recovered { generation, members } => {
                        _ = generations.entry(generation).or_default().insert(members)
                    }
                    Entry::Finished { members } => _ = finished.insert(rank, members),
                    _ => {}
                }
            }
        }
        problems.extend(
            generations.values().filter(|lists| lists.len() > 1).map(|lists| format!("both went on: {lists:?}")),
        );
        let spared = Vec::from_iter((0..codes.len()).filter(|&rank| !self.may_be_out(rank)));
        let has_finished =
            |rank: &usize| finished.get(rank).is_some_and(|members| spared.iter().all(|it| members.contains(it)));
        if 2 * spared.len() > codes.len() && !spared.iter().all(has_finished) {
            problems.push(format!("ranks {spared:?} did not finish together"));
        }
        problems
    }
}

fn campaign(seeds: std::ops::Range<u64>) {
    as_rank(&[("timeout", &TIMEOUT.as_secs().to_string())], |settings| {
        take_part(&settings, std::env::var("TEST_folder").unwrap().as_ref());
    });
    let seeds = Mutex::new(chosen(seeds));
    let test = std::thread::current();
    let next = || seeds.lock().unwrap().next().map(Run::new);
    let conduct = |run: Run| {
        let (problems, latency) = run.conduct(test.name().unwrap())?;
        if !problems.is_empty() {
            println!("{run:?}\n  {}", problems.join("\n  "));
        }
        Some((problems.is_empty(), latency))
    };
    let runs = each(0..AT_ONCE, |_| Vec::from_iter(std::iter::from_fn(next).filter_map(conduct))).concat();
    let violations = runs.iter().filter(|(is_right, _)| !is_right).count();
    let mut latencies = Vec::from_iter(runs.iter().filter_map(|&(_, latency)| latency));
    latencies.sort();
    println!("{} runs, {violations} with a violation", runs.len());
    if let (Some(median), Some(worst)) = (latencies.get(latencies.len() / 2), latencies.last()) {
        println!(
            "in {} runs of kills alone, the last error came after {median:.2?}, at worst {worst:.2?}",
            latencies.len()
        );
    }
    assert_eq!(violations, 0);
}

#[test]
fn a_few_runs_with_several_faults() {
    campaign(0..AT_ONCE as u64);
}

#[test]
#[ignore = "takes about a quarter of an hour"]
fn a_thousand_runs_with_several_faults() {
    campaign(0..1000);
}

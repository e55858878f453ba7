//! Seeded runs of random collectives on 2 to 8 ranks, with a kill, a stop, a cut link or a mismatch at a random moment.
//!
//! In each, no rank may hang, every call that succeeds must be right, and every survivor must name the rank at fault.
//! The survivors then recover and make more calls. `TEST_SEEDS=17..18` repeats one run's choices.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tutti_plan::ALGORITHMS;
use tutti_runtime::{Collective, Communicator, DataType, ErrorKind, Operation, Settings};

use crate::bed::{Bed, cut};
use crate::collectives::cases;
use crate::job::{DONE, HUNG, KILLED, Launcher, as_rank, barrier, die, each, finish, freeze};
use crate::reference::{Case, draw};

/// For stops and cuts. Several runs share the processors, and a rank that gets none for half of this looks stopped.
const TIMEOUT: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Kill,
    Stop,
    Cut,
    Mismatch,
}

const FAULTS: [Fault; 4] = [Fault::Kill, Fault::Stop, Fault::Cut, Fault::Mismatch];

/// All that a seed decides.
#[derive(Debug)]
struct Run {
    seed: u64,
    fault: Fault,
    victim: usize,
    hosts: Vec<usize>,
}

pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut run = Self { seed, fault: FAULTS[seed as usize % 4], victim: 0, hosts: Vec::new() };
        let size = 2 + run.below(7, 0);
        let spread = if run.fault == Fault::Cut { 2 } else { [1, 3, 1000][run.below(3, 1)] };
        run.hosts = (0..size).map(|rank| if rank == 0 { 0 } else { run.below(spread, 100 + rank as u64) }).collect();
        run.victim = run.below(size, 2);
        if run.fault == Fault::Cut {
            let far = 1 + run.below(size - 1, 3);
            run.hosts[far] = 1;
        }
        run
    }

    fn below(&self, limit: usize, which: u64) -> usize {
        draw([self.seed, which, 0]) as usize % limit
    }

    /// The victim's calls: at one place, another than the others make, or two in another order.
    fn stray(&self, cases: &mut [Case]) {
        let at = self.below(cases.len() - 1, 4);
        let (kind, next) = (cases[at].collective, cases[at + 1].collective);
        let case = &mut cases[at];
        match self.below(6, 5) {
            0 if kind != Collective::Barrier && !kind.has_counts() => {
                case.count = [case.count + 1, case.count * 9 + 70_000][at % 2]
            }
            1 if kind != Collective::Barrier => {
                case.data_type = if case.data_type == DataType::I32 { DataType::U32 } else { DataType::I32 }
            }
            2 if kind.reduces() => {
                case.operation = if case.operation == Operation::Max { Operation::Min } else { Operation::Max }
            }
            3 if kind.has_root() => case.root += 1,
            4 if kind != next => cases.swap(at, at + 1),
            _ => {
                case.collective = Collective::ALL
                    .into_iter()
                    .filter(|&other| other != kind)
                    .nth(self.below(Collective::ALL.len() - 1, 6))
                    .unwrap()
            }
        }
    }

    fn is_at_fault(&self, rank: usize, seen_from: usize) -> bool {
        if self.fault == Fault::Cut { self.hosts[rank] != self.hosts[seen_from] } else { rank == self.victim }
    }

    /// The ranks that must go on. Of two that cannot reach each other, the larger side does, or the one with rank 0.
    fn survivors(&self) -> Vec<usize> {
        let all = 0..self.hosts.len();
        let on = |host| Vec::from_iter(all.clone().filter(|&rank| self.hosts[rank] == host));
        match self.fault {
            Fault::Mismatch => all.collect(),
            Fault::Cut => on(usize::from(on(1).len() > on(0).len())),
            Fault::Stop if on(0) == [0] && self.hosts.len() == 2 => vec![0],
            _ => all.filter(|&rank| rank != self.victim).collect(),
        }
    }

    /// One rank's part. It leaves in `folder` how long it took to get its error, and what it found wrong.
    fn take_part(&self, mut settings: Settings, folder: PathBuf) {
        let rank = settings.rank.unwrap() as usize;
        settings
            .set("algorithm", ALGORITHMS.get(self.below(2 * ALGORITHMS.len(), 7)).map_or("auto", |it| it.name()))
            .unwrap();
        settings.set("copy", ["auto", "cached", "streamed", "direct", "returned"][self.below(5, 8)]).unwrap();
        let (comm, mut planned) =
            (Communicator::from_env(&settings).unwrap(), cases(self.seed, Collective::ALL.into(), 16));
        // Across hosts a sum is rounded twice, unlike the reference's. F16 holds any sum of eight ranks' values.
        for case in planned.iter_mut().filter(|case| comm.spans_hosts() && case.operation == Operation::Sum) {
            if matches!(case.data_type, DataType::Bf16 | DataType::F8E4M3 | DataType::F8E5M2) {
                case.data_type = DataType::F16;
            }
        }
        let mut own = planned.clone();
        barrier(&comm).and_then(|()| barrier(&comm)).ok();
        if matches!(self.fault, Fault::Stop | Fault::Cut) {
            comm.set_timeout(TIMEOUT).unwrap();
        }
        let (fault, moment, delay) =
            (self.fault, folder.join("moment"), Duration::from_micros(self.below(60_000, 9) as u64));
        if rank == self.victim && fault == Fault::Mismatch {
            self.stray(&mut own);
        } else if rank == self.victim {
            std::thread::spawn(move || {
                std::thread::sleep(delay);
                (fault == Fault::Cut).then(cut);
                std::fs::write(moment, now().as_micros().to_string()).unwrap();
                (fault == Fault::Kill).then(|| die());
                (fault == Fault::Stop).then(freeze);
            });
        }

        // A wrong result panics.
        let error = own.iter().cycle().find_map(|case| case.attempt(&comm).err()).unwrap();
        let (failed, text) = (now(), error.to_string());
        let is_right = match self.fault {
            Fault::Mismatch => {
                error.kind() == ErrorKind::Mismatch && text.contains(&format!("rank {} called", self.victim))
            }
            Fault::Stop if rank == self.victim => true,
            _ => {
                let kind = if self.fault == Fault::Kill { ErrorKind::PeerLost } else { ErrorKind::Timeout };
                let named = error.rank().filter(|&named| self.is_at_fault(named, rank) && error.kind() == kind);
                named.is_some_and(|named| text.contains(&format!("rank {named} ")))
            }
        };
        if !is_right {
            std::fs::write(folder.join(format!("misnamed {rank}")), text).unwrap();
        }
        if !(self.fault == Fault::Stop && rank == self.victim) {
            std::fs::write(folder.join(format!("failed {rank}")), failed.as_micros().to_string()).unwrap();
        }

        let recovered = comm.recover().and_then(|(rest, survivors)| {
            rest.set_timeout(Duration::from_secs(60))?;
            planned[..3].iter().try_for_each(|case| case.attempt(&rest)).map(|()| survivors)
        });
        let expected = Some(self.survivors()).filter(|survivors| survivors.contains(&rank));
        if recovered.as_ref().ok() != expected.as_ref() {
            std::fs::write(folder.join(format!("misrecovered {rank}")), format!("{recovered:?}")).unwrap();
        }
    }

    /// Returns what went wrong, and how long after the fault the last rank had its error; nothing if it cannot run.
    fn conduct(&self, test: &str) -> Option<(BTreeSet<String>, Option<Duration>)> {
        let (folder, launcher) = (tempfile::tempdir().unwrap(), Launcher::of(test, self.hosts.len()));
        let variables = [("TEST_seed", &*self.seed.to_string()), ("TEST_folder", folder.path().to_str().unwrap())];
        let start = |(rank, host): (usize, &usize)| {
            launcher.command(rank, &[]).envs(variables).env("TEST_host_id", host.to_string()).spawn().unwrap()
        };
        let codes = match self.fault {
            Fault::Cut => Bed::new().map(|bed| finish(bed.spawn(&launcher, &self.hosts, &variables)))?,
            _ => finish(self.hosts.iter().enumerate().map(start).collect()),
        };
        let due = |rank| if self.fault == Fault::Kill && rank == self.victim { KILLED } else { DONE };
        let ended = codes.iter().enumerate().filter(|&(rank, &code)| code != due(rank));
        let ended = ended
            .map(|(rank, &code)| format!("{} {rank}: {code:?}", if code == Some(HUNG) { "hung" } else { "wrong" }));
        let notes = |start: &'static str| notes(folder.path(), start);
        let time = |start| notes(start).filter_map(|(_, time)| time.parse().ok()).max().map(Duration::from_micros);
        let latency = time("failed").zip(time("moment")).map(|(failed, moment)| failed.saturating_sub(moment));
        Some((ended.chain(notes("mis").map(|(name, text)| format!("{name}: {text}"))).collect(), latency))
    }
}

/// The names and contents of the files in `folder` whose names begin with `start`.
fn notes(folder: &Path, start: &'static str) -> impl Iterator<Item = (String, String)> + use<> {
    let files = std::fs::read_dir(folder).unwrap().map(Result::unwrap);
    let notes =
        files.map(|file| (file.file_name().into_string().unwrap(), std::fs::read_to_string(file.path()).unwrap()));
    notes.filter(move |(name, _)| name.starts_with(start))
}

/// The seeds in `TEST_SEEDS`, or else these.
pub fn chosen(seeds: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("TEST_SEEDS") else { return seeds };
    text.split_once("..").map(|(from, to)| from.parse().unwrap()..to.parse().unwrap()).unwrap()
}

fn campaign(seeds: std::ops::Range<u64>) {
    let variable = |name| std::env::var(name).ok();
    as_rank(&[], |settings| {
        Run::new(variable("TEST_seed").unwrap().parse().unwrap())
            .take_part(settings, variable("TEST_folder").unwrap().into());
    });
    let (seeds, test) = (Mutex::new(chosen(seeds)), std::thread::current());
    let next = || seeds.lock().unwrap().next().map(Run::new);
    let conduct = |run: Run| {
        let (problems, latency) = run.conduct(test.name().unwrap())?;
        (!problems.is_empty()).then(|| println!("{run:?}: {problems:#?}"));
        Some((run.fault, problems, latency))
    };
    let runs = each(0..AT_ONCE, |_| Vec::from_iter(std::iter::from_fn(next).filter_map(conduct))).concat();

    println!("fault     runs  hung  wrong  misnamed  misrecovered  last error: median    worst");
    for fault in FAULTS {
        let runs = Vec::from_iter(runs.iter().filter(|run| run.0 == fault));
        let with = |word| runs.iter().filter(|run| run.1.iter().any(|it| it.starts_with(word))).count();
        let [hung, wrong, misnamed, misrecovered] = ["hung", "wrong", "misnamed", "misrecovered"].map(with);
        let mut times = Vec::from_iter(runs.iter().filter_map(|run| run.2));
        times.sort();
        let [median, worst] =
            [times.get(times.len() / 2), times.last()].map(|it| it.map_or("-".into(), |it| format!("{it:.2?}")));
        let fault = format!("{fault:?}").to_lowercase();
        println!(
            "{fault:8} {:5} {hung:5} {wrong:6} {misnamed:9} {misrecovered:13} {median:>19} {worst:>8}",
            runs.len()
        );
    }
    assert!(runs.iter().all(|run| run.1.is_empty()));
}

#[test]
fn a_few_random_faults() {
    campaign(0..24);
}

#[test]
#[ignore = "takes about ten minutes"]
fn a_thousand_random_faults() {
    campaign(0..1000);
}

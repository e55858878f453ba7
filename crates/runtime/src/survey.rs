//! Collects the reports of a communicator's members from all its hosts. One member answers for each host.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use tutti_plan::Rank;

use crate::group::Group;
use crate::health::report::ProcessReport;
use crate::stragglers::{Delays, Straggler};

/// How many hosts are asked at a time. Each takes a connection.
const AT_ONCE: usize = 32;
/// How long a member gets before the next on its host is asked too. It may have been stopped.
const TURN: Duration = Duration::from_millis(300);
/// How many turns a host gets.
const TURNS: usize = 5;
/// The survey ends if no host has answered for this long.
const SILENCE: Duration = Duration::from_secs(3);

/// A host that has not answered yet.
struct Host {
    /// The members to ask in turn.
    ranks: Vec<Rank>,
    turns: usize,
    next_turn: Instant,
}

/// The reports of those that answer. It ends early once it `is_cancelled`.
pub fn survey(group: &Group, with_stacks: bool, is_cancelled: impl Fn() -> bool) -> Vec<ProcessReport> {
    let mut reports = ProcessReport::of_members(&group.shm.members, with_stacks);
    let Some(remote) = &group.remote else { return reports };
    let mut by_host = BTreeMap::<u32, Vec<Rank>>::new();
    for rank in (0..group.size).filter(|&rank| group.member(rank).is_none()) {
        by_host.entry(remote.peers.host(rank)).or_default().push(rank);
    }
    let mut last_answer = Instant::now();
    let mut unasked = VecDeque::from_iter(by_host.into_values());
    let mut asked = Vec::<Host>::new();
    let number = remote.with_detector(|detector| detector.open_survey());
    while !(asked.is_empty() && unasked.is_empty()) && last_answer.elapsed() < SILENCE && !is_cancelled() {
        let sleeper = group.shm.memory.notifier().prepare([]);
        let now = Instant::now();
        for (world_rank, answer) in remote.with_detector(|detector| detector.take_answers(number)) {
            let has_answered = |host: &mut Host| host.ranks.iter().any(|&it| remote.peers.world_rank(it) == world_rank);
            if asked.extract_if(.., has_answered).count() > 0 {
                reports.extend(answer);
                last_answer = now;
            }
        }
        asked.retain(|host| host.turns < TURNS || now < host.next_turn);
        let room = unasked.len().min(AT_ONCE - asked.len());
        asked.extend(unasked.drain(..room).map(|ranks| Host { ranks, turns: 0, next_turn: now }));
        for host in asked.iter_mut().filter(|host| host.next_turn <= now) {
            // Later turns ask more members, in case several are stopped or have gone.
            let before = (1 << host.turns) - 1;
            for &rank in host.ranks.iter().skip(before).take(before + 1) {
                remote.ask_for_reports(rank, number, with_stacks);
            }
            host.turns += 1;
            host.next_turn = now + TURN;
        }
        if !asked.is_empty() {
            sleeper.sleep(TURN / 4);
        }
    }
    remote.with_detector(|detector| detector.close_survey(number));
    // A process whose ranks count as several hosts answers for each of them, and each time with all its ranks.
    let mut seen = HashSet::new();
    reports.retain(|process| seen.insert(process.id));
    reports
}

/// The members that answer, ranked by the delay that they have caused in all communicators of their job.
pub fn stragglers(group: &Group) -> Vec<Straggler> {
    let mut delays = Delays::default();
    for process in survey(group, false, || false) {
        for member in process.ranks.iter().filter(|it| it.communicator == group.shm.context_id) {
            for part in process.ranks.iter().filter(|it| (it.job, it.job_rank) == (member.job, member.job_rank)) {
                delays.add(member.rank as usize, part.delayed_others, &part.recent_shares);
            }
        }
    }
    delays.ranking()
}

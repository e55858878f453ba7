//! The rules under schedules that no real job could be made to follow.

use proptest::prelude::*;

use super::*;

/// Ranks that see each other only as they were when they last met.
struct Job {
    ballots: Vec<AgreementState>,
    views: Vec<Vec<Voter>>,
}

fn why() -> Error {
    Error::new(ErrorKind::Timeout, "overdue")
}

impl Job {
    fn new(size: usize) -> Self {
        let unknown = Voter { agreement: None, standing: Standing::Awaited, has_heard: false };
        Self {
            ballots: vec![AgreementState { turn: 1, ..AgreementState::default() }; size],
            views: vec![vec![unknown; size]; size],
        }
    }

    fn ask(&mut self, rank: usize, peer: usize) {
        self.views[peer][rank].agreement = Some(self.ballots[rank].clone());
        self.views[rank][peer].agreement = Some(self.ballots[peer].clone());
        self.views[rank][peer].has_heard = true;
    }

    fn step(&mut self, rank: usize) {
        let own = &mut self.ballots[rank];
        if own.held.is_some() || own.refusal.is_some() {
            return;
        }
        match (Vote { rank: rank as Rank, own, voters: &self.views[rank] }).next() {
            Move::Follow(_) => {}
            Move::FenceOff(ranks) => {
                own.fenced_off = ranks;
                self.views[rank].iter_mut().for_each(|voter| voter.has_heard = false);
            }
            Move::Adopt(decision) => {
                assert!(own.adopted.replace(decision).is_none());
                self.views[rank].iter_mut().for_each(|voter| voter.has_heard = false);
            }
            Move::Finish(decision) => own.held = Some(decision),
            Move::GiveUp(error) => own.refusal = Some((1, error.report())),
        }
    }

    fn play(&mut self, rank: usize, peer: usize, event: u8) {
        match event {
            0 => self.views[rank][peer].standing = Standing::Overdue(why()),
            1 => self.views[rank][peer].standing = Standing::Awaited,
            2..=5 => self.ask(rank, peer),
            _ => self.step(rank),
        }
    }
}

#[test]
fn a_proposal_that_only_one_survivor_saw_before_its_leader_died_is_not_rivalled() {
    let mut job = Job::new(3);
    [(0, 1), (0, 2), (1, 2)].into_iter().for_each(|(rank, peer)| job.ask(rank, peer));
    job.step(0);
    job.ask(2, 0);
    (1..3).for_each(|rank| job.views[rank][0].standing = Standing::Out(why()));
    for _ in 0..4 {
        [1, 1, 2, 2].into_iter().for_each(|rank| job.step(rank));
        job.ask(1, 2);
    }
    assert!(job.ballots[1..].iter().all(|it| it.held == job.ballots[0].adopted), "{:?}", job.ballots);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(3000, |cases| cases.parse().unwrap()),
        rng_seed: prop::test_runner::RngSeed::Fixed(4),
        ..ProptestConfig::default()
    })]

    #[test]
    fn two_decisions_never_hold_whoever_is_suspected(
        size in 2..6usize,
        suspicions in any::<[u8; 5]>(),
        events in prop::collection::vec((0..60usize, 0..60usize, 0..10u8), 0..200),
    ) {
        let mut job = Job::new(size);
        let pairs = (0..size).flat_map(|rank| (0..size).map(move |peer| (rank, peer)));
        pairs.filter(|&(rank, peer)| suspicions[rank] >> peer & 1 == 1).for_each(|(rank, peer)| job.play(rank, peer, 0));
        events.into_iter().for_each(|(rank, peer, event)| job.play(rank % size, peer % size, event));
        let held: Vec<_> = (0..).zip(&job.ballots).filter_map(|(rank, it)| Some((rank, it.held.as_ref()?))).collect();
        prop_assert!(held.iter().all(|&(rank, decision)| decision == held[0].1 && decision.has(rank)), "{held:?}");
    }

    #[test]
    fn all_survivors_get_the_same_decision_whoever_dies_and_whenever(
        size in 2..7usize,
        deaths in prop::collection::vec((0..60usize, 0..80usize), 0..4),
        events in prop::collection::vec((0..60usize, 0..60usize, 2..10u8), 80),
    ) {
        let mut job = Job::new(size);
        let mut is_dead = vec![false; size];
        let rounds = (0..6 * size * size).flat_map(|at| [2, 9].map(|event| (at, at / size, event)));
        for (time, (rank, peer, event)) in events.into_iter().chain(rounds).enumerate() {
            deaths.iter().filter(|&&(_, when)| when == time).for_each(|&(victim, _)| is_dead[victim % size] = true);
            let rank = rank % size;
            let peer = peer % size;
            match (is_dead[rank], is_dead[peer]) {
                (true, _) => {}
                (false, true) if event < 6 => job.views[rank][peer].standing = Standing::Out(why()),
                _ => job.play(rank, peer, event),
            }
        }
        let survivors: Vec<_> = (0..size).filter(|&rank| !is_dead[rank]).map(|rank| &job.ballots[rank]).collect();
        prop_assert!(survivors.iter().all(|it| it.held.is_some() && it.held == survivors[0].held), "{survivors:?}");
    }
}

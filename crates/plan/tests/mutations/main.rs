//! Damages good schedules at random. The verifier must reject the result, or else be right to accept it.

mod interpreter;

use std::collections::HashSet;

use tutti_plan::{ALGORITHMS, Collective, Form, Operand, RoundId, Schedule, Span, Step, Task, verify_schedules};

/// A linear congruential generator; its high bits are random enough to pick mutations.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    fn pick<'a, T>(&mut self, items: &'a mut [T]) -> Option<&'a mut T> {
        items.get_mut(self.below(items.len().max(1)))
    }

    fn operand(&mut self, ranks: usize) -> Operand {
        let form = [Form::Raw, Form::Partial, Form::Final][self.below(3)];
        [Operand::Input, Operand::Output, Operand::Scratch(0, form), Operand::Peer(self.below(ranks) as u32, form)]
            [self.below(4)]
    }

    /// Removes, repeats or exchanges items.
    fn disturb<T: Clone>(&mut self, items: &mut Vec<T>) {
        if items.is_empty() {
            return;
        }
        let (one, other) = (self.below(items.len()), self.below(items.len()));
        match self.below(3) {
            0 => drop(items.remove(one)),
            1 => items.insert(other, items[one].clone()),
            _ => items.swap(one, other),
        }
    }
}

fn mutate_step(step: &mut Step, ranks: usize, dice: &mut Dice) -> Option<()> {
    let small = dice.below(ranks + 1) as u32;
    match dice.below(10) {
        0 => step.span.start = small,
        1 => step.span.len = small,
        2 => step.span = Span { run: small, stride: dice.below(5) as i32 - 2, ..step.span },
        3 => step.onto = step.onto.xor(Some(Span { start: small, ..step.span })),
        4 => *step = step.clone().striding(dice.below(3) as i32 - 1, dice.below(3) as i32 - 1),
        5 => dice.disturb(&mut step.sources),
        6 => dice.disturb(&mut step.destinations),
        7 => *dice.pick(&mut step.sources)? = dice.operand(ranks),
        8 => *dice.pick(&mut step.destinations)? = dice.operand(ranks),
        _ => step.destinations.push(dice.operand(ranks)),
    }
    Some(())
}

/// Returns nothing if the part that it chose to change is not there.
fn mutate(schedule: &mut Schedule, ranks: usize, dice: &mut Dice) -> Option<()> {
    let lanes = schedule.lanes.len();
    let lane = dice.pick(&mut schedule.lanes)?;
    let at = dice.below(lane.len().max(1));
    let round = lane.get_mut(at)?;
    match dice.below(10) {
        0 => dice.disturb(lane),
        1 => dice.disturb(&mut round.steps),
        2 => round.repeat = dice.below(ranks) as u32,
        3 => round.after = round.after.xor(Some(RoundId { lane: dice.below(lanes), round: 0 })),
        4 => {
            let steps = round.steps.split_off(dice.below(round.steps.len() + 1));
            let rest = tutti_plan::Round { steps, ..round.clone() };
            lane.insert(at + dice.below(2), rest);
        }
        5 => {
            let steps = lane.get(at + 1)?.steps.clone();
            lane[at].steps.extend(steps);
            lane.remove(at + 1);
        }
        _ => mutate_step(dice.pick(&mut round.steps)?, ranks, dice)?,
    }
    Some(())
}

/// The good schedules of every algorithm and collective, for a few small numbers of ranks.
fn instances() -> impl Iterator<Item = (String, Task, Vec<Schedule>)> {
    let pairs = ALGORITHMS.iter().flat_map(|algorithm| Collective::ALL.map(|collective| (algorithm, collective)));
    pairs.filter(|(algorithm, collective)| algorithm.supports(*collective)).flat_map(|(algorithm, collective)| {
        [2, 3, 4, 6, 7].map(|ranks| {
            let task = Task { collective, ranks, rank: 0, root: u32::from(collective.has_root()) };
            let schedules = (0..ranks).map(|rank| algorithm.schedule(&Task { rank, ..task })).collect();
            (format!("{algorithm} {collective} of {ranks}"), task, schedules)
        })
    })
}

#[test]
fn good_schedules_run_on_links_of_one_slice() {
    for (name, task, schedules) in instances() {
        assert_eq!(interpreter::check(&task, &schedules, &mut Dice(1)), Ok(()), "{name}");
    }
}

#[test]
fn no_step_can_be_left_out() {
    for (name, task, good) in instances() {
        for (rank, schedule) in good.iter().enumerate() {
            let rounds = schedule
                .lanes
                .iter()
                .enumerate()
                .flat_map(|(lane, rounds)| (0..rounds.len()).map(move |at| (lane, at)));
            for (lane, round) in rounds {
                for step in 0..schedule.lanes[lane][round].steps.len() {
                    let mut broken = good.clone();
                    broken[rank].lanes[lane][round].steps.remove(step);
                    let verdict = verify_schedules(task.collective, task.root, &broken);
                    assert!(verdict.is_err(), "{name}: rank {rank}, lane {lane}, round {round}, step {step}");
                }
            }
        }
    }
}

#[test]
fn mutants_are_rejected_or_really_right() {
    let (mut dice, mut kinds, mut accepted, mut rejected) = (Dice(2024), HashSet::new(), 0, 0);
    for (name, task, good) in instances() {
        for _ in 0..400 {
            let (mut mutant, ranks) = (good.clone(), good.len());
            // Making the same choices on all ranks mimics a mistake in an algorithm, and keeps more links matched.
            let (seed, victim) = (dice.below(1 << 30) as u64, dice.below(2 * ranks));
            for (_, schedule) in mutant.iter_mut().enumerate().filter(|&(rank, _)| rank == victim || victim >= ranks) {
                let mut choices = Dice(seed);
                (0..=seed % 2).for_each(|_| mutate(schedule, ranks, &mut choices).unwrap_or_default());
            }
            match verify_schedules(task.collective, task.root, &mutant) {
                Ok(_) if mutant == good => {}
                Ok(_) => {
                    accepted += 1;
                    assert_eq!(interpreter::check(&task, &mutant, &mut dice), Ok(()), "{name}: {mutant:#?}");
                }
                Err(flaw) => {
                    rejected += 1;
                    kinds.insert(flaw.kind);
                }
            }
        }
    }
    assert!(accepted > 1000 && rejected > 2 * accepted, "{accepted} accepted, {rejected} rejected");
    assert!(kinds.len() >= 15, "only {kinds:?}");
}

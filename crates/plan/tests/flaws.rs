//! Schedules that are wrong in one way each, and what the verifier says about them.

use tutti_plan::Collective::{self, *};
use tutti_plan::FlawKind::{self, *};
use tutti_plan::Form::{Final, Partial, Raw};
use tutti_plan::Operand::{Input, Output, Peer, Scratch};
use tutti_plan::{Algorithm, Lane, Operand, Round, RoundId, Schedule, Span, Step, Task, verify_schedules};

const WHOLE: Span = Span::one(0);

/// All ranks' schedules, ready to be damaged.
struct Case(Collective, Vec<Schedule>);

impl Case {
    fn of(name: &str, collective: Collective, ranks: u32) -> Self {
        let algorithm = Algorithm::named(name).unwrap();
        Self(
            collective,
            (0..ranks).map(|rank| algorithm.schedule(&Task { collective, ranks, rank, root: 0 })).collect(),
        )
    }

    /// Ranks with one chunk, one scratch buffer and one lane.
    fn written(collective: Collective, ranks: u32, lane: impl Fn(u32) -> Lane) -> Self {
        Self(collective, (0..ranks).map(|rank| Schedule::single(1, 1, lane(rank))).collect())
    }

    fn schedule(mut self, rank: usize, change: impl FnOnce(&mut Schedule)) -> Self {
        change(&mut self.1[rank]);
        self
    }

    fn everywhere(mut self, change: impl Fn(&mut Schedule)) -> Self {
        self.1.iter_mut().for_each(change);
        self
    }

    fn round(self, rank: usize, round: usize, change: impl FnOnce(&mut Round)) -> Self {
        self.schedule(rank, |schedule| change(&mut schedule.lanes[0][round]))
    }

    fn step(self, (rank, round, step): (usize, usize, usize), change: impl FnOnce(&mut Step)) -> Self {
        self.round(rank, round, |round| change(&mut round.steps[step]))
    }

    #[track_caller]
    fn fails(self, kind: FlawKind, words: &str) {
        let flaw = verify_schedules(self.0, 0, &self.1).expect_err("accepted");
        assert!(flaw.kind == kind && flaw.to_string().contains(words), "{:?}: {flaw}", flaw.kind);
    }

    #[track_caller]
    fn holds(self) {
        verify_schedules(self.0, 0, &self.1).unwrap();
    }
}

/// Each rank has one round: step 0 sends the input to the other two, and step 1 folds all three.
fn one_shot() -> Case {
    Case::of("one_shot", Allreduce, 3)
}

fn copy(source: Operand, destination: Operand) -> Step {
    Step::copy(WHOLE, source, destination)
}

fn in_turn(steps: impl IntoIterator<Item = Step>) -> Lane {
    steps.into_iter().map(|step| Round::new([step])).collect()
}

fn after(lane: usize, round: usize) -> Option<RoundId> {
    Some(RoundId { lane, round })
}

#[test]
fn wrong_dimensions() {
    one_shot().schedule(1, |own| own.chunks = 2).fails(Malformed, "rank 1 and rank 0 disagree on the number of chunks");
    one_shot().schedule(2, |own| own.scratch = 1).fails(Malformed, "number of scratch buffers: 1 and 0");
    one_shot().schedule(1, |own| own.lanes.push(vec![])).fails(Malformed, "number of lanes");
    one_shot().everywhere(|own| own.chunks = 0).fails(Malformed, "has no chunks");
    one_shot().everywhere(|own| own.lanes.resize(9, vec![])).fails(Malformed, "has 9 lanes");
    Case::of("ring", Allgather, 3).everywhere(|own| own.chunks = 4).fails(Malformed, "a chunk for each of the 3 ranks");
    Case(Allreduce, vec![]).fails(Request, "at least one rank");
}

#[test]
fn malformed_rounds_and_steps() {
    one_shot().round(1, 0, |round| round.repeat = 0).fails(Malformed, "rank 1, lane 0, round 0: runs zero times");
    one_shot().round(1, 0, |round| round.after = after(0, 0)).fails(Malformed, "its own lane");
    one_shot().round(1, 0, |round| round.after = after(1, 0)).fails(Malformed, "does not exist");
    let fold = (2, 0, 1);
    one_shot().step(fold, |step| step.span.run = 0).fails(Malformed, "runs are empty");
    one_shot().step(fold, |step| step.span.start = 1).fails(Malformed, "in a buffer of 1");
    one_shot().step(fold, |step| step.destinations.clear()).fails(Malformed, "a source and a destination");
    one_shot().step(fold, |step| step.sources[0] = Peer(3, Raw)).fails(Malformed, "rank 3, which does not exist");
    one_shot().step(fold, |step| step.destinations.push(Scratch(0, Partial))).fails(Malformed, "does not declare");
    let repeats = Span::strided(0, 3, 1, 2);
    Case::of("ring", Allreduce, 4).step((0, 0, 0), |step| step.span = repeats).fails(Malformed, "chunk 0 twice");
    Case::of("chain", Broadcast, 2).step((0, 0, 0), |step| step.sources.push(Input)).fails(Malformed, "no operation");
}

#[test]
fn buffers_that_are_not_the_ranks_to_touch() {
    one_shot().step((0, 0, 1), |step| step.destinations.push(Input)).fails(OutOfBounds, "writes the input");
    let keep = |step: &mut Step| step.destinations.push(Output);
    Case::of("chain", Reduce, 3).step((1, 0, 0), keep).fails(OutOfBounds, "output does not hold");
    Case::of("chain", ExclusiveScan, 3).step((0, 0, 0), keep).fails(OutOfBounds, "output does not hold");
    Case::of("ring", Allgather, 3)
        .step((1, 0, 0), |step| step.span.start = 0)
        .fails(OutOfBounds, "input does not hold");
    let drifts_off = Case::of("pairwise", ReduceScatter, 6)
        .step((0, 1, 1), |step| *step = Step { destinations: vec![Output], ..step.clone().striding(1, -1) });
    drifts_off.fails(OutOfBounds, "rank 0, lane 0, round 1 (repeat 1), step 1: touches chunk 1");
}

#[test]
fn misused_links() {
    one_shot().step((1, 0, 1), |step| step.sources[1] = Peer(1, Raw)).fails(LinkMisuse, "its own rank");
    Case::of("pairwise", Alltoall, 4).round(0, 1, |round| round.repeat += 1).fails(LinkMisuse, "(repeat 3), step 0");
    let again = copy(Input, Peer(1, Raw));
    one_shot().round(0, 0, |round| round.steps.insert(0, again)).fails(LinkMisuse, "sends to rank 1 twice");
    one_shot().step((0, 0, 1), |step| step.sources.push(Peer(2, Raw))).fails(LinkMisuse, "from rank 2 twice");
}

#[test]
fn unmatched_transfers() {
    let unheard = one_shot().step((1, 0, 1), |step| step.sources.truncate(2));
    unheard.fails(Unmatched, "rank 2, lane 0, round 0, step 0: sends to rank 1, which has no receive left");
    one_shot().step((2, 0, 0), |step| step.destinations.truncate(1)).fails(Unmatched, "receives from rank 2");
    let two_lanes = one_shot().everywhere(|own| own.lanes.push(vec![]));
    two_lanes.schedule(0, |own| own.lanes.swap(0, 1)).fails(Unmatched, "receives from rank 0");
}

#[test]
fn lengths_that_could_differ() {
    let halves = || Case::of("rabenseifner", Allreduce, 4);
    halves().step((0, 0, 0), |step| step.span.len = 1).fails(Length, "expects chunks 2-3, but rank 0");
    let backwards = Span::strided(3, 2, 1, -1);
    halves().step((0, 0, 0), |step| step.span = backwards).fails(Length, "sends chunks 3,2");
    one_shot().step((0, 0, 1), |step| step.onto = Some(WHOLE)).fails(Length, "renumbers chunks");
    let bruck = || Case::of("bruck", Alltoall, 4);
    bruck().step((0, 0, 1), |step| step.onto = Some(WHOLE)).fails(Length, "reads a span of 2 and writes one of 1");
    bruck().step((0, 0, 0), |step| step.span.len = 1).fails(Length, "sends chunk 1");
    Case(Alltoallv, bruck().1).fails(Length, "straight from an input to an output");
}

#[test]
fn forms_that_would_round_wrongly() {
    let (chain, middle) = (|| Case::of("chain", Reduce, 3), (1, 0, 0));
    chain().step(middle, |step| step.sources[1] = Peer(2, Partial)).fails(Form, "expects partial data");
    chain().step(middle, |step| step.destinations[0] = Peer(0, Raw)).fails(Form, "a partial result to rank 0 (raw)");
    one_shot().step((0, 0, 0), |step| step.destinations[0] = Peer(1, Partial)).fails(Form, "written once");
    Case::of("ring", Allreduce, 3)
        .step((0, 0, 1), |step| step.destinations[0] = Scratch(0, Final))
        .fails(Form, "elsewhere");
    let narrow = |via| {
        Case::written(Reduce, 3, |rank| match rank {
            0 => in_turn([
                Step::new(WHOLE, [Input, Peer(1, Raw)], [via]),
                Step::new(WHOLE, [via, Peer(2, Raw)], [Output]),
            ]),
            _ => in_turn([copy(Input, Peer(0, Raw))]),
        })
    };
    narrow(Scratch(0, Partial)).holds();
    narrow(Output).fails(Form, "folds output, which has already been rounded");
    let widened = [copy(Input, Output), copy(Output, Scratch(0, Partial))];
    Case::written(Allreduce, 1, |_| in_turn(widened.clone())).fails(Form, "a final result to scratch 0 (partial)");
}

#[test]
fn overlaps_within_a_round() {
    one_shot().round(1, 0, |round| round.steps.swap(0, 1)).fails(Overlap, "in place, which step 1 reads, and a write");
    one_shot().round(1, 0, |round| round.steps.push(copy(Input, Output))).fails(Overlap, "step 2 also writes");
    one_shot().step((1, 0, 1), |step| step.destinations.push(Output)).fails(Overlap, "also writes");
    let rotates = Step { onto: Some(Span::range(1, 2)), ..Step::copy(Span::range(0, 2), Input, Output) };
    Case::of("bruck", Alltoall, 2).round(0, 0, |round| round.steps = vec![rotates]).fails(Overlap, "different list");
    let wider = Case::of("rabenseifner", Allreduce, 4).step((0, 1, 1), |step| {
        step.span.len = 2;
        step.destinations = vec![Scratch(0, Partial)];
    });
    wider.fails(Overlap, "chunk 1 of scratch 0 (partial), which step 0 reads as part of a different list");
}

#[test]
fn races_between_lanes() {
    let trees = || Case::of("double_binary_tree", Allreduce, 4);
    trees().schedule(0, |own| own.lanes[1][0].after = None).fails(Race, "rank 0, lane 1, round 0, step 0: writes");
    trees().schedule(0, |own| own.lanes[3][0].after = after(0, 0)).fails(Race, "lane 3, round 0, step 0 reads");

    // Waits order rounds through other lanes, even idle ones, but only up to the round that they name.
    let relayed = |awaited| {
        let park = vec![Round::new([]), Round::new([copy(Input, Scratch(0, Raw))])];
        let relay = Round { after: after(0, awaited), ..Round::new([]) };
        let finish = Round { after: after(1, 0), ..Round::new([copy(Scratch(0, Raw), Output)]) };
        Case(Allreduce, vec![Schedule::new(1, 1, vec![park, vec![relay], vec![finish]])])
    };
    relayed(1).holds();
    relayed(0).fails(Race, "no wait orders the two");
}

#[test]
fn slices_that_wait_in_a_circle() {
    let fused =
        |rank: u32| Step::new(WHOLE, [Input, Peer((rank + 2) % 3, Partial)], [Output, Peer((rank + 1) % 3, Partial)]);
    Case::written(Allreduce, 3, |rank| in_turn([fused(rank)])).fails(Cycle, "needs each slice from");

    // Rank 0's fold needs a reply that its own write must come before.
    let trailing = Case::written(Reduce, 2, |rank| {
        vec![Round::new(match rank {
            0 => vec![
                Step::new(WHOLE, [Input, Peer(1, Partial)], [Scratch(0, Partial)]),
                Step::new(WHOLE, [Scratch(1, Raw)], [Output, Peer(1, Raw)]),
            ],
            _ => vec![Step::new(WHOLE, [Input, Peer(0, Raw)], [Peer(0, Partial)])],
        })]
    });
    trailing.everywhere(|own| own.scratch = 2).fails(Cycle, "needs it from here first");
}

#[test]
fn schedules_that_need_buffering() {
    let send_then_receive = one_shot().everywhere(|own| own.lanes[0] = in_turn(own.lanes[0][0].steps.clone()));
    send_then_receive.fails(Deadlock, "never reached unless links buffer");

    // Rank 0 waits for an answer in the next round, but rank 1 answers while it is still receiving.
    let early_answer = Case::written(Allreduce, 2, |rank| match rank {
        0 => in_turn([copy(Input, Peer(1, Raw)), copy(Peer(1, Final), Output)]),
        _ => in_turn([Step::new(WHOLE, [Peer(0, Raw), Input], [Output, Peer(0, Final)])]),
    });
    early_answer.fails(Deadlock, "rank 1, lane 0, round 0, step 0: sends to rank 0, lane 0, round 1, step 0");

    // The send alone could finish, but not while a write that trails it holds a slice of a later transfer.
    let held_back = Case::written(Allreduce, 2, |rank| {
        let steps = [copy(Input, Peer(1, Raw)), copy(Peer(1, Final), Output)];
        let fold = Step::new(WHOLE, [Peer(0, Raw), Input], [Output]);
        if rank == 0 { vec![Round::new(steps)] } else { in_turn([fold, copy(Output, Peer(0, Final))]) }
    });
    held_back.fails(Deadlock, "receives from rank 1, lane 0, round 1");
}

#[test]
fn lanes_that_wait_for_each_other() {
    let trees = || Case::of("double_binary_tree", Allreduce, 4);
    trees().schedule(2, |own| own.lanes[0][0].after = after(1, 0)).fails(Deadlock, "rank 2, lane 0, round 0: never");
    let first_tree_first = || trees().schedule(0, |own| own.lanes[2][0].after = after(0, 0));
    first_tree_first().holds();
    first_tree_first().schedule(1, |own| own.lanes[0][0].after = after(2, 0)).fails(Deadlock, "never reached");
}

#[test]
fn reads_of_the_wrong_data() {
    let ring = Case::of("ring", Allreduce, 4).step((1, 0, 1), |step| step.destinations[0] = Scratch(1, Partial));
    ring.everywhere(|own| own.scratch = 2)
        .fails(Unwritten, "rank 1, lane 0, round 1, step 0: reads chunk 3 of scratch 0");

    // Apart this is right. In place, an average or a scaled sum would change the input before it is sent.
    let finishes_early = |collective| {
        Case::written(collective, 2, |rank| match (rank, collective) {
            (0, _) => in_turn([copy(Input, Output), copy(Input, Peer(1, Raw))]),
            (_, Scan) => in_turn([Step::new(WHOLE, [Peer(0, Raw), Input], [Output])]),
            _ => in_turn([copy(Peer(0, Raw), Output)]),
        })
    };
    finishes_early(Scan).fails(Clobbered, "which in place rank 0, lane 0, round 0, step 0 has overwritten");
    finishes_early(Broadcast).holds();

    let shifting = |rank: u32| {
        let turn = |by: u32| {
            let (to, from) = ((rank + by) % 3, (rank + 3 - by) % 3);
            Round::new([
                Step::copy(Span::one(to), Input, Peer(to, Raw)),
                Step::copy(Span::one(from), Peer(from, Raw), Output),
            ])
        };
        Schedule::single(3, 0, vec![Round::new([Step::copy(Span::one(rank), Input, Output)]), turn(1), turn(2)])
    };
    Case(Alltoall, (0..3).map(shifting).collect()).fails(Clobbered, "round 2, step 0");
}

#[test]
fn wrong_results() {
    let fold = (2, 0, 1);
    one_shot()
        .step(fold, |step| step.sources.truncate(2))
        .fails(Lost, "step 1: leaves chunk 0 of the output without rank 2");
    one_shot().step(fold, |step| step.sources.push(Input)).fails(CountedTwice, "rank 2's input counted twice");
    one_shot().step(fold, |step| step.sources.rotate_left(1)).fails(Divergent, "another order than on rank 0");
    one_shot().step(fold, |step| step.sources.swap(0, 1)).fails(Divergent, "rank 2, lane 0");
    Case::of("pairwise", Alltoall, 3)
        .schedule(0, |own| drop(own.lanes[0].remove(0)))
        .fails(Lost, "never writes chunk 0");
    let swapped = Case::of("one_shot", Alltoall, 3).step((0, 0, 0), |step| step.span.start = 2);
    swapped.fails(Misplaced, "with chunk 2 of rank 0's input");
    Case(Scan, one_shot().1).fails(Misplaced, "rank 1's input, which does not belong");
    Case::of("chain", ExclusiveScan, 2).step((1, 0, 0), |step| step.sources.push(Input)).fails(Misplaced, "rank 1's");
}

#[test]
fn leaky_barriers() {
    let short = Case::of("dissemination", Barrier, 5).everywhere(|own| own.lanes[0].truncate(2));
    short.fails(Unsynchronised, "rank 0 can leave before rank 1 has entered");

    // In one round, a rank signals without waiting for what it is meant to pass on.
    let hasty =
        |own: &mut Schedule| own.lanes[0] = vec![Round::new(own.lanes[0].iter().flat_map(|round| round.steps.clone()))];
    Case::of("dissemination", Barrier, 3).everywhere(hasty).holds();
    Case::of("dissemination", Barrier, 4).everywhere(hasty).fails(Unsynchronised, "before rank 1");

    // A sender learns nothing from being heard.
    let link = |rank: u32| [Peer(1 - rank, Final)];
    let one_way =
        |rank| if rank == 0 { Step::new(Span::EMPTY, [], link(0)) } else { Step::new(Span::EMPTY, link(1), []) };
    Case::written(Barrier, 2, |rank| in_turn([one_way(rank)])).fails(Unsynchronised, "rank 0 can leave");
}

/// Three ranks reduce in a switch, which hands the result to all of them.
fn switched() -> Case {
    let steps =
        [Step::copy(WHOLE, Input, Operand::Switch(7, Raw)), Step::copy(WHOLE, Operand::Switch(7, Final), Output)];
    Case::written(Allreduce, 3, |_| vec![Round::new(steps.clone())])
}

#[test]
fn switch_links_are_proved_like_any_other() {
    switched().holds();
    switched().round(1, 0, |round| drop(round.steps.remove(0))).fails(Lost, "without rank 1's input");
    switched().round(2, 0, |round| round.repeat = 2).fails(Unmatched, "switch 7 of lane 0 has 1 messages at rank 0");
    switched().everywhere(|it| it.lanes[0][0].steps.truncate(1)).fails(Unmatched, "has no reader");
    switched()
        .step((0, 0, 0), |step| step.destinations[0] = Operand::Switch(7, Final))
        .fails(Form, "already been rounded");
    switched().step((0, 0, 1), |step| step.sources[0] = Operand::Switch(7, Partial)).fails(Form, "written once");
    let apart =
        |it: &mut Schedule| it.lanes[0] = it.lanes[0][0].steps.iter().map(|it| Round::new([it.clone()])).collect();
    switched().schedule(0, apart).fails(Deadlock, "ranks from 3 on are switches");
}

#[test]
fn no_algorithm_offers_an_engine_a_switch() {
    for algorithm in tutti_plan::ALGORITHMS {
        for collective in Collective::ALL.into_iter().filter(|&it| algorithm.supports(it)) {
            let Case(_, mut schedules) = Case::of(algorithm.name(), collective, 6);
            assert_eq!(tutti_plan::wire_switches(collective, &mut schedules), Ok(vec![]));
        }
    }
}

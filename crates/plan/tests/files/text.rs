//! Tutti's own format.

use tutti_plan::Collective::{self, *};
use tutti_plan::{
    ALGORITHMS, Algorithm, Constraints, CostModel, Machine, Placement, Query, Schedule, Span, Strategy, Task, file,
    verify_schedules,
};

use crate::{check_damage, refusal};

pub const STORED: [&str; 2] =
    [include_str!("../stored/schedule-1.txt"), include_str!("../stored/schedule-1-reduce.txt")];

pub fn written(name: &str, collective: Collective, ranks: u32) -> String {
    let algorithm = Algorithm::named(name).unwrap();
    file::write(&Task { collective, ranks, rank: 0, root: 0 }, |task| algorithm.schedule(task)).unwrap()
}

/// All that an engine sees of a schedule, apart from its sizes.
fn meaning(strategy: &Strategy, task: Task, placement: &Placement) -> Vec<String> {
    let unrolled = strategy.unroll(task, placement.layout(strategy), tutti_plan::WireFormat::Plain).unwrap();
    let schedule = unrolled.schedule();
    let chunks = |span: Span| Vec::from_iter(span.iter(schedule.chunks));
    let mut lines = Vec::from_iter((0..schedule.chunks).map(|chunk| schedule.block(chunk).to_string()));
    for (lane, turns) in unrolled.lanes().iter().enumerate() {
        for turn in turns {
            lines.push(format!("{lane} {:?}", turn.after));
            for action in unrolled.actions(turn) {
                let operands = [Vec::from_iter(action.sources()), Vec::from_iter(action.destinations())];
                let trails = Vec::from_iter(action.trails());
                lines.push(format!("{:?} {operands:?} {trails:?}", [action.read, action.written].map(chunks)));
            }
        }
    }
    lines
}

#[test]
fn every_algorithm_and_hierarchy_is_read_back_as_it_was_written() {
    let placements: [&[&[u32]]; 7] = [
        &[&[0]],
        &[&[0; 2]],
        &[&[0; 11]],
        &[&[0, 0, 0, 1, 1, 1, 2, 2, 2]],
        &[&[0, 1, 0, 1, 2, 2, 0]],
        &[&[0, 1, 1, 1, 1, 1, 2, 2, 3, 3, 3, 4]],
        &[&[0, 0, 0, 0, 1, 1, 1, 1], &[0, 0, 1, 1, 2, 2, 3, 3]],
    ];
    for (levels, collective) in placements.iter().flat_map(|levels| Collective::ALL.map(|it| (levels, it))) {
        let placement = Placement::new(levels, 64, 1).unwrap();
        let ranks = placement.ranks();
        let task = Task { collective, ranks, rank: 0, root: if collective.has_root() { ranks / 2 } else { 0 } };
        let query = Query { collective, ranks, bytes: 1 << 20, widening: 1 };
        let mut strategies = Vec::from_iter(placement.candidates(&query, &Constraints::default()));
        for algorithm in ALGORITHMS {
            let constraints = Constraints { flat: false, levels: &[Some(algorithm.clone())] };
            strategies.extend(placement.hierarchies(&query, &constraints).map(Strategy::Layered));
        }
        for strategy in strategies.iter().filter(|_| collective != Alltoallv) {
            let schedule = |task: &Task| strategy.schedule(task, placement.layout(strategy));
            let text = file::write(&task, schedule).unwrap();
            let proved = file::read(&text).unwrap_or_else(|bad| panic!("{strategy} on {levels:?}: {bad}\n{text}"));
            let all: Vec<Schedule> = (0..ranks).map(|rank| schedule(&Task { rank, ..task })).collect();
            assert_eq!(Ok(proved.proof()), verify_schedules(collective, task.root, &all));
            let read = Strategy::Flat(Algorithm::from_proved("file", proved));
            for task in (0..ranks).map(|rank| Task { rank, ..task }) {
                assert_eq!(meaning(&read, task, &placement), meaning(strategy, task, &placement), "{strategy}");
            }
        }
    }
}

#[test]
fn a_file_has_the_traits_and_about_the_cost_of_its_algorithm() {
    let machine = Machine::one_host(8, 8);
    for (name, is_ordered) in [("one_shot", true), ("two_shot", true), ("ring", false), ("rabenseifner", false)] {
        let read = Algorithm::from_proved("file", file::read(&written(name, Allreduce, 8)).unwrap());
        assert_eq!(read.keeps_rank_order(Allreduce), is_ordered, "{name}");
        assert_eq!(read.uses_board(Allreduce, 8), name == "one_shot");
        for (bytes, widening) in [(64, 1), (1 << 24, 1), (1 << 24, 2)] {
            let query = Query { collective: Allreduce, ranks: 8, bytes, widening };
            let ratio = read.cost(&query, &machine) / Algorithm::named(name).unwrap().cost(&query, &machine);
            assert!((0.75..1.25).contains(&ratio), "{name} of {bytes}: {ratio}");
        }
    }
}

#[test]
fn a_ring_in_a_file_is_known_to_cross_between_hosts_only_now_and_then() {
    let placement = Placement::new(&[&[0, 0, 0, 0, 1, 1, 1, 1]], 4, 1).unwrap();
    let query = Query { collective: Allreduce, ranks: 8, bytes: 1 << 24, widening: 1 };
    let read = Algorithm::from_proved("file", file::read(&written("ring", Allreduce, 8)).unwrap());
    let [from_file, built_in] =
        [read, Algorithm::named("ring").unwrap()].map(|it| placement.cost(&Strategy::Flat(it), &query));
    assert!((from_file / built_in - 1.0).abs() < 0.01, "{from_file} and {built_in}");
}

#[test]
fn files_of_version_1_are_read_whole() {
    let [alltoall, reduce] = STORED.map(|source| file::read(source).unwrap());
    assert_eq!(alltoall.task(), Task { collective: Alltoall, ranks: 3, rank: 0, root: 0 });
    assert_eq!(alltoall.proof().to_string(), "4 transfers, longest chain 2 hops, 0 roundings, 2 scratch buffers");
    let listing = "\
3 chunks, 2 scratch buffers of 4 chunks; chunks are the blocks of ranks 2,1,0
lane 0
  round 0
    chunks 0-1: input -> rank 1 (final)
lane 1
  round 0, after round 0 of lane 0
    chunks 0-1: rank 1 (final) -> output
    chunk 2: input -> output";
    assert_eq!(alltoall.schedules()[0].to_string(), listing);
    assert_eq!(reduce.task(), Task { collective: Reduce, ranks: 4, rank: 0, root: 1 });
    assert_eq!(reduce.proof().to_string(), "5 transfers, longest chain 3 hops, 2 roundings, 1 scratch buffer");
}

#[test]
fn spelling_does_not_matter() {
    for clean in STORED.map(String::from).into_iter().chain([written("ring", ReduceScatter, 4)]) {
        let variants = [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            clean.replace('\n', " \t# note\n\n"),
            clean.replace(' ', "\u{a0}\t"),
            clean.replace(',', " ; "),
            clean.replace(" -> ", "->").replace(": ", ":").replace(" + ", "+"),
            clean.replace("->", "\u{2192}").replace("0-1", "0\u{2013}1"),
            clean.replace("version ", "version = ").replace("collective ", "collective: ").replace("e_s", "e s"),
            clean.replace("  round 0\n", "round:\n").replace("  round 1\n", "round\n"),
            clean.trim_end().to_uppercase(),
        ];
        for variant in variants {
            let read = file::read(&variant).unwrap_or_else(|bad| panic!("{bad}\n{variant}"));
            assert_eq!(read.schedules(), file::read(&clean).unwrap().schedules());
        }
    }
}

#[test]
fn a_mistake_is_told_with_its_line() {
    let cases = [
        ("version", "My ring\nversion", "line 1: expected `version 1`, but found \"My ring\"; a title or a comment"),
        ("version 1", "version 2\nwhatever", "line 1: it has version 2, but this release reads only version 1"),
        ("allreduce", "allreduse", "line 2: there is no collective \"allreduse\"; the choices are allreduce, "),
        ("allreduce", "alltoallv", "line 2: alltoallv takes no file"),
        ("ranks 3\n", "", "it needs a line such as `ranks 4`"),
        ("ranks 3", "ranks 1,024", "line 3: expected the end of the line, but found \"024\""),
        ("ranks 3", "ranks 1025", "line 3: a file has from 1 to 1024 ranks, not 1025"),
        ("ranks 3", "ranks 4", "it has no line `rank 3`"),
        ("ranks 3", "ranks 3\nroot 0", "line 4: allreduce has no root"),
        ("ranks 3", "ranks 3\nranks 3", "line 4: line 3 has already set this"),
        ("chunks 3", "chunks 0", "line 4: a buffer has at least one chunk"),
        ("chunks 3", "chunks 99999999999", "line 4: the number \"99999999999\" is too large"),
        ("\nrank 1\n", "\nrank 0\n", "line 20: rank 0 has already begun on line 6"),
        ("  round 0\n", "", "line 7: a step must come after a line such as `round 0`"),
        ("round 1", "round 2", "line 10: this is round 1 of its lane"),
        (
            "round 1",
            "round 1, after round 0 of lane 5",
            "line 10: rank 0, lane 0, round 1: waits for round 0 of lane 5",
        ),
        ("chunk 2:", "chunk 3:", "line 8: rank 0, lane 0, round 0, step 0: there is no chunk 3"),
        ("chunk 2:", "chunks 2,2:", "line 8: rank 0, lane 0, round 0, step 0: chunk 2 is listed twice"),
        ("rank 1 (raw)", "rank 1", "line 8: rank 0, lane 0, round 0, step 0: expected the data's form"),
        ("rank 1 (raw)", "rank 7 (raw)", "line 8: rank 0, lane 0, round 0, step 0: there is no rank 7"),
        ("rank 1 (raw)", "rank 0 (raw)", "line 8: rank 0, lane 0, round 0, step 0: links to its own rank"),
        (
            "+ input -> output",
            "-> output",
            "line 12: rank 0, lane 0, round 1, step 1: leaves chunk 0 of the output without rank 0's input",
        ),
        (
            "1: scratch 0",
            "1: scratch 1",
            "line 11: rank 0, lane 0, round 1, step 0: reads chunk 1 of scratch 1 (partial) before anything",
        ),
    ];
    check_damage(&written("ring", Allreduce, 3), &cases);
    let cases = [
        ("blocks 2,1,0", "blocks 0-4000000000", "line 7: `blocks` must name each of the 3 ranks once"),
        ("chunks 3\n", "chunks 4\n", "line 5: alltoall needs equally many chunks for each of the 3 ranks"),
        (
            ", after round 2 of lane 0",
            "",
            "line 27: rank 1, lane 0, round 2, step 0: writes chunk 0 of scratch 1 (final), which rank 1, lane 1",
        ),
    ];
    check_damage(STORED[0], &cases);
    assert_eq!(refusal(" \n# nothing\n"), "it is empty");
}

/// Two ranks, with `body` for each. In it, `peer` stands for the other.
fn pair(collective: &str, chunks: u32, body: &str) -> String {
    let [first, second] = ["rank 1", "rank 0"].map(|peer| body.replace("peer", peer));
    format!("version 1\ncollective {collective}\nranks 2\nchunks {chunks}\nrank 0\n{first}\nrank 1\n{second}")
}

#[test]
fn what_could_hang_or_give_a_wrong_number_is_refused() {
    let buffered =
        pair("allreduce", 1, "round\nchunk 0: input -> peer (raw)\nround\nchunk 0: peer (raw) + input -> output");
    assert!(refusal(&buffered).ends_with("which is never reached unless links buffer"));
    let unordered = pair("allreduce", 1, "round\nchunk 0: input -> peer (raw)\nchunk 0: peer (raw) + input -> output");
    assert!(refusal(&unordered).contains("folded in another order than on rank 0"));
    let irregular = pair("allreduce", 16, "round\nchunks 0,1,5,7,8: input -> output");
    assert!(refusal(&irregular).contains("must be equally long runs at equal distances"));

    // The two parts of a block of three elements have two and one.
    let across_parts = pair("alltoall", 4, "round\nchunk 0: input -> peer\nchunk 3: peer -> output");
    assert!(refusal(&across_parts).contains("expects chunk 3, but rank 0, lane 0, round 0, step 0 sends chunk 0"));
    let across_parts = pair("alltoall", 4, "round\nchunk 0: input -> scratch 0 as chunk 1");
    assert!(refusal(&across_parts).contains("moves a chunk to another part of a block"));

    // Rank 0 would divide rank 1's average by its own number of inputs.
    let scan = "version 1\ncollective scan\nranks 2\nchunks 1\n\
                rank 0\nround\nchunk 0: input + rank 1 (raw) -> scratch 0 (final)\n\
                round\nchunk 0: scratch 0 (final) -> rank 1 (final)\nchunk 0: input -> output\n\
                rank 1\nround\nchunk 0: input -> rank 0 (raw)\nround\nchunk 0: rank 0 (final) -> output";
    assert!(refusal(scan).contains("in a scan each rank finishes its own result"));
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let cases = [
        (" ".repeat(file::MAX_BYTES + 1), "it is larger than 32 MiB"),
        (pair("barrier", 1, &"round\n".repeat(600_000)), "more than 1048576 rounds and steps"),
        (pair("allreduce", 3_000_000, ""), "hold 6000000 chunks, and the limit is 4194304"),
        (pair("allreduce", 10_000, "round\nchunk 0: input -> scratch 254 (raw)"), "hold 5120000 chunks"),
        (pair("allreduce", 2_000_000, "round\nchunks 0-1999999: input + input -> output"), "more than 4194304 times"),
        (
            pair("barrier", 1, &("round".to_owned() + &"\nno chunks: nothing -> nothing".repeat(8193))),
            "than 8192 steps",
        ),
    ];
    for (source, cause) in cases {
        assert!(refusal(&source).contains(cause), "{cause}");
    }
    let task = Task { collective: Allreduce, ranks: 1025, rank: 0, root: 0 };
    assert!(file::write(&task, |_| unreachable!()).unwrap_err().cause.contains("1 to 1024 ranks"));
}

/// Comparing every pair of these rounds would take minutes.
#[test]
fn lanes_that_take_many_turns_on_one_chunk_are_proved_quickly() {
    const ROUNDS: usize = 50_000;
    let step = "chunk 0: input -> scratch 0";
    let first =
        String::from_iter((1..ROUNDS).map(|round| format!("round after round {} of lane 1\n{step}\n", round - 1)));
    let second = String::from_iter((0..ROUNDS).map(|round| format!("round after round {round} of lane 0\n{step}\n")));
    let source = format!(
        "version 1\ncollective broadcast\nranks 1\nchunks 1\nrank 0\nround\n{step}\n{first}lane 1\n{second}\
         round\nchunk 0: scratch 0 -> output"
    );
    assert_eq!(file::read(&source).unwrap().schedules()[0].lanes[1].len(), ROUNDS + 1);
    let racing = source.replace("round after round 777 of lane 1", "round");
    assert!(refusal(&racing).ends_with("and no wait orders the two"));
}

//! Schedules and proofs as people read them.

use tutti_plan::{Algorithm, Collective, Task, verify};

fn listing(name: &str, collective: Collective, ranks: u32, rank: u32) -> String {
    Algorithm::named(name).unwrap().schedule(&Task { collective, ranks, rank, root: 0 }).to_string()
}

#[test]
fn repeats_are_listed_once() {
    let expected = "\
8 chunks, 1 scratch buffer
lane 0
  round 0
    chunk 2: input -> rank 4 (raw)
    chunk 1: rank 2 (raw) + input -> scratch 0 (partial)
  round 1, 5 times
    chunk 1: scratch 0 (partial) -> rank 4 (partial); then chunks -1
    chunk 0: rank 2 (partial) + input -> scratch 0 (partial); then chunks -1
  round 2
    chunk 4: scratch 0 (partial) -> rank 4 (partial)
    chunk 3: rank 2 (partial) + input -> output";
    assert_eq!(listing("ring", Collective::ReduceScatter, 8, 3), expected);
}

#[test]
fn every_part_of_a_schedule_shows_briefly() {
    let cases = [
        ("one_shot", Collective::Allreduce, 100, "chunk 0: ranks 0-2 (raw) + input + ranks 4-99 (raw) -> output"),
        ("bruck", Collective::Allgather, 6, "chunks 5,0: rank 5 (final) -> output"),
        ("bruck", Collective::Alltoall, 100, "chunks 2-3,6-7,10-11,14-15,18-19,22-23,... (50 in all): scratch 0"),
        ("bruck", Collective::Alltoall, 4, "chunks 3,1: input -> scratch 0 (final) as chunks 0,2"),
        ("pairwise", Collective::Alltoall, 8, "-> rank 5 (final); then chunks +1, ranks +1"),
        ("double_binary_tree", Collective::Allreduce, 8, "lane 3\n  round 0, after round 0 of lane 2\n"),
        ("dissemination", Collective::Barrier, 8, "no chunks: nothing -> rank 4 (final)"),
    ];
    for (name, collective, ranks, line) in cases {
        let text = listing(name, collective, ranks, 3);
        assert!(text.contains(line), "{text}");
    }
    assert_eq!(listing("one_shot", Collective::Barrier, 1, 0), "1 chunk, 0 scratch buffers\nlane 0: idle");
}

#[test]
fn a_proof_is_one_line() {
    let proof = verify(&Algorithm::named("ring").unwrap(), Collective::Allreduce, 4, 0).unwrap();
    assert_eq!(proof.to_string(), "24 transfers, longest chain 6 hops, 1 rounding, 1 scratch buffer");
}

//! Importing MSCCL's XML.

use tutti_plan::Collective::Allreduce;
use tutti_plan::{Algorithm, Task, file};

use crate::programs::{Move, Program};
use crate::{check_damage, refusal};

/// A ring allreduce in place. Every rank sends before it receives, and forwards while it receives.
pub fn ring(ranks: u32) -> String {
    let mut xml = format!(
        "<algo name=\"ring\" proto=\"LL\" nchannels=\"1\" nchunksperloop=\"{ranks}\" ngpus=\"{ranks}\" \
         coll=\"allreduce\" inplace=\"1\">\n"
    );
    for rank in 0..ranks {
        xml += &format!("<gpu id=\"{rank}\" i_chunks=\"{ranks}\" o_chunks=\"0\" s_chunks=\"0\">\n");
        xml += &format!(
            "<tb id=\"0\" send=\"{}\" recv=\"{}\" chan=\"0\">\n",
            (rank + 1) % ranks,
            (rank + ranks - 1) % ranks
        );
        let middle = ranks as usize - 2;
        let types = [vec!["s"], vec!["rrs"; middle], vec!["rrcs"], vec!["rcs"; middle], vec!["r"]].concat();
        for (step, kind) in (0..).zip(types) {
            let chunk = (rank + 2 * ranks - 1 - step) % ranks;
            xml += &format!(
                "<step s=\"{step}\" type=\"{kind}\" srcbuf=\"i\" srcoff=\"{chunk}\" dstbuf=\"i\" dstoff=\"{chunk}\" \
                 cnt=\"1\" depid=\"-1\" deps=\"-1\" hasdep=\"0\"/>\n"
            );
        }
        xml += "</tb>\n</gpu>\n";
    }
    xml + "</algo>\n"
}

#[test]
fn a_ring_that_counts_on_buffering_becomes_the_built_in_ring() {
    for ranks in [3, 8] {
        let imported = file::read(&ring(ranks)).unwrap();
        let built_in = tutti_plan::verify(&Algorithm::named("ring").unwrap(), Allreduce, ranks, 0);
        assert_eq!(Ok(imported.proof()), built_in);
        assert_eq!(imported.schedules()[0].lanes[0].len() as u32, 2 * (ranks - 1));
    }
}

fn allreduce(ranks: u32, moves: Vec<Move>) -> String {
    Program { collective: Allreduce, ranks, chunks: 1, is_in_place: true, moves }.xml()
}

#[test]
fn ranks_that_add_in_orders_of_their_own_get_the_same_bits() {
    let pairs = || (0..4).flat_map(|rank| (1..4).map(move |distance| (rank, (rank + distance) % 4)));
    let fetch = |(rank, peer)| Move { from: (peer, 'i', 0), to: (rank, 's', peer), count: 1, adds: false };
    let add = |(rank, peer)| Move { from: (rank, 's', peer), to: (rank, 'i', 0), count: 1, adds: true };
    let imported = file::read(&allreduce(4, pairs().map(fetch).chain(pairs().map(add)).collect())).unwrap();
    assert_eq!(imported.proof().to_string(), "12 transfers, longest chain 1 hop, 1 rounding, 0 scratch buffers");
    assert!(imported.proof().is_in_rank_order);
    let direct = Algorithm::direct().schedule(&Task { collective: Allreduce, ranks: 4, rank: 0, root: 0 });
    assert_eq!(imported.schedules()[0], direct);
}

#[test]
fn ranks_that_add_different_subtotals_are_refused() {
    // Rank 0 gets x0 + (x1 + x2), and rank 2 gets (x0 + x1) + x2.
    let moves = [
        ((1, 'i', 0), (1, 's', 0), false),
        ((0, 'i', 0), (1, 's', 0), true),
        ((2, 'i', 0), (1, 'i', 0), true),
        ((1, 'i', 0), (0, 'i', 0), true),
        ((1, 's', 0), (2, 'i', 0), true),
        ((0, 'i', 0), (1, 'i', 0), false),
    ];
    let xml = allreduce(3, moves.map(|(from, to, adds)| Move { from, to, count: 1, adds }).into());
    assert_eq!(refusal(&xml), "its ranks add the inputs in different groupings, so they would get different floats");
}

#[test]
fn spelling_does_not_matter() {
    let clean = ring(3);
    let variants = [
        clean.replace('\n', "\r\n\r\n"),
        clean.replace('\n', ""),
        clean.replace('"', "'").to_uppercase(),
        clean.replace("=\"", " = \" "),
        format!("\n<?xml version=\"1.0\"?>\n<!-- <a><b> it's a ring -->\n{clean}"),
    ];
    for variant in variants {
        assert_eq!(file::read(&variant).unwrap().schedules(), file::read(&clean).unwrap().schedules());
    }
}

#[test]
fn a_mistake_is_told_with_its_line() {
    let cases = [
        ("\"allreduce\"", "\"custom\"", "line 1: <algo> has coll=\"custom\", but needs allreduce, allgather, "),
        ("ngpus=\"3\"", "ngpus=\"4\"", "line 1: <algo> has ngpus=\"4\", but 3 <gpu> elements"),
        ("ngpus=\"3\"", "ngpus=\"2000\"", "line 1: a file has from 1 to 1024 ranks"),
        (" inplace=\"1\"", "", "line 1: <algo> lacks the attribute `inplace`"),
        ("inplace=\"1\"", "inplace=\"0\"", "rank 0 never writes chunk 0 of its output"),
        (
            "loop=\"3\"",
            "loop=\"4\"",
            "rank 0 never writes chunk 3 of its output, which leaves it without rank 1's input",
        ),
        ("</algo>", "", "it is not well-formed XML"),
        ("<algo", "<!DOCTYPE algo [<!ENTITY a 'b'>]><algo", "it is not well-formed XML"),
        ("<gpu id=\"1\"", "<gpu id=\"0\"", "line 11: <gpu> is the second with id=\"0\""),
        ("<step s=\"1\"", "<step s=\"9\"", "line 3: <tb> has no <step> with s=\"1\""),
        ("<step s=\"1\"", "<op s=\"1\"", "line 5: <op> stands where MSCCL's XML has <step>"),
        ("send=\"1\"", "send=\"0\"", "line 3: <tb> has send=\"0\", but needs another rank, or -1"),
        ("send=\"1\"", "send=\"-1\"", "line 4: <step> sends, but its <tb> names no rank in `send`"),
        ("</tb>", "</tb><tb id='1' send='1' chan='0'/>", "line 9: <tb> shares channel 0 from rank 0 to rank 1"),
        ("\"rrs\"", "\"ra\"", "line 5: <step> has type=\"ra\", but needs one of s, r, rcs"),
        ("cnt=\"1\"", "cnt=\"4000000000\"", "line 4: the steps read and write chunks more than 4194304 times"),
        (
            "cnt=\"1\"",
            "cnt=\"2\"",
            "line 14: rank 1, thread block 0, step 1: expects 1 chunk, but rank 0, thread block 0, step 0 sends 2",
        ),
        (
            "depid=\"-1\" deps=\"-1\"",
            "depid=\"3\" deps=\"0\"",
            "line 4: <step> waits for step 0 of thread block 3, which does not",
        ),
        (
            "type=\"s\"",
            "type=\"nop\"",
            "line 17: rank 1, thread block 0, step 4: waits for ever for a message from rank 0",
        ),
        (
            "type=\"r\"",
            "type=\"nop\"",
            "line 25: rank 2, thread block 0, step 3: sends to rank 0, which never receives it",
        ),
        (
            "srcbuf=\"i\"",
            "srcbuf=\"s\"",
            "line 4: rank 0, thread block 0, step 0: reads chunk 2 of scratch before anything",
        ),
        (
            "srcoff=\"2\"",
            "srcoff=\"1\"",
            "line 14: rank 1, thread block 0, step 1: adds chunk 1 of the inputs to chunk 2",
        ),
        (
            "\"rrs\"",
            "\"rcs\"",
            "line 8: rank 0, thread block 0, step 4: leaves chunk 1 of the output without rank 0's input",
        ),
    ];
    check_damage(&ring(3), &cases);
    let twice = Move { from: (1, 'i', 0), to: (0, 'i', 0), count: 1, adds: true };
    assert!(refusal(&allreduce(2, vec![twice; 2])).contains("step 1: counts rank 1's input twice"));
}

#[test]
fn a_missing_dependency_is_named() {
    let moves =
        [((1, 'i', 0), (0, 's', 0), false), ((0, 's', 0), (0, 'i', 0), true), ((0, 'i', 0), (1, 'i', 0), false)];
    let xml = allreduce(2, moves.map(|(from, to, adds)| Move { from, to, count: 1, adds }).into());
    assert_eq!(file::read(&xml).unwrap().proof().hops, 2);
    let racing = xml.replacen("depid='3'", "depid='-1'", 1);
    assert!(refusal(&racing).contains("of scratch without waiting for its write by rank 0, thread block 3, step 0"));
}

#[test]
fn markup_that_would_strain_the_parser_is_refused() {
    assert_eq!(refusal(&"<a b='/>'>".repeat(1_000_000)), "line 1: elements are nested more than 16 deep");
    let attributes = String::from_iter((0..500_000).map(|at| format!(" a{at}=''")));
    assert_eq!(refusal(&format!("\n<algo{attributes}/>")), "line 2: an element has more than 32 attributes");
}

//! Gives both readers random programs and damaged files. `TUTTI_TEST_FUZZ_CASES` makes the run longer.

use fastrand::Rng;
use tutti_plan::Collective::{Allgather, Allreduce, Alltoall, Barrier, Scan};
use tutti_plan::{Proved, file};

use crate::programs::Program;
use crate::{msccl, text};

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("TUTTI_TEST_FUZZ_CASES").map_or(usual, |cases| cases.parse().unwrap())
}

/// What has been read must survive being written and read again.
fn check_rewriting(proved: &Proved, source: &str) {
    let text = file::write(&proved.task(), |task| proved.schedule(task).unwrap().clone()).unwrap();
    let again = file::read(&text).unwrap_or_else(|bad| panic!("{bad}\n{source}"));
    assert_eq!(again.proof(), proved.proof(), "{source}");
}

#[test]
fn every_correct_program_is_imported() {
    for seed in seeds(400) {
        let xml = Program::random(&mut Rng::with_seed(seed)).xml();
        let proved = file::read(&xml).unwrap_or_else(|bad| panic!("seed {seed}: {bad}"));
        check_rewriting(&proved, &xml);
    }
}

/// Changes a line, a word or a character.
fn damage(source: &str, rng: &mut Rng) -> String {
    const ODD: [&str; 14] =
        ["0", "1", "2", "7", "-1", "255", "65536", "4294967295", "", "\u{e9}", "\r", "<", "\"", "0-3"];
    let mut pieces = Vec::from_iter(match rng.u32(..8) {
        0..3 => source.split_inclusive(&['\n'][..]).collect(),
        3..7 => source.split_inclusive(&[' ', '\n', '"', '\'', ':'][..]).collect(),
        _ => source.split("").collect::<Vec<_>>(),
    });
    if pieces.is_empty() {
        return String::new();
    }
    let [one, other] = [(); 2].map(|()| rng.usize(..pieces.len()));
    match rng.u32(..12) {
        0 => drop(pieces.remove(one)),
        1 => pieces.insert(one, pieces[other]),
        2 => pieces.swap(one, other),
        3 => pieces.swap(one, one.saturating_sub(1)),
        4 => pieces[one] = pieces[other],
        5 => pieces.truncate(one),
        _ => {
            let digits = Vec::from_iter(source.match_indices(|it: char| it.is_ascii_digit()));
            let Some(&(at, _)) = rng.choice(&digits) else { return String::new() };
            return [&source[..at], ODD[rng.usize(..ODD.len())], &source[at + 1..]].concat();
        }
    }
    pieces.concat()
}

fn check_damaged(sample: impl Fn(&mut Rng) -> String) {
    let mut accepted = 0;
    let seeds = seeds(4000);
    for seed in seeds.clone() {
        let mut rng = Rng::with_seed(seed);
        let mut source = sample(&mut rng);
        for _ in 0..rng.u32(1..=2) {
            source = damage(&source, &mut rng);
        }
        match file::read(&source) {
            Ok(proved) => {
                accepted += 1;
                check_rewriting(&proved, &source);
            }
            Err(bad) => {
                let lines = 1 + source.matches(['\n', '\r']).count();
                assert!(bad.line.is_none_or(|line| (1..=lines).contains(&line)), "seed {seed}: {bad}");
                assert!(!bad.cause.contains("could not be put into rounds"), "seed {seed}: {bad}");
            }
        }
    }
    assert!((seeds.end / 100..seeds.end / 2).contains(&accepted), "{accepted} were accepted");
}

#[test]
fn damaged_text_is_refused_or_proved() {
    let instances = [("ring", Allreduce), ("double_binary_tree", Allreduce), ("bruck", Alltoall), ("bruck", Allgather)];
    let instances = instances.into_iter().chain([("dissemination", Barrier), ("chain", Scan)]);
    let written = instances.map(|(name, collective)| text::written(name, collective, 4));
    let samples = Vec::from_iter(written.chain(text::STORED.map(String::from)));
    check_damaged(|rng| samples[rng.usize(..samples.len())].clone());
}

#[test]
fn damaged_xml_is_refused_or_proved() {
    check_damaged(|rng| if rng.u32(..4) == 0 { Program::random(rng).xml() } else { msccl::ring(rng.u32(2..=4)) });
}

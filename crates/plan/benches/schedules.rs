//! Times the planning of a call among a million ranks: `cargo bench -p tutti-plan`.

use std::hint::black_box;
use std::time::Instant;

use tutti_plan::{Algorithm, Cluster, Collective, Constraints, Layout, Query, Task};

const RANKS: u32 = 1_000_000;

fn main() {
    let labels = |label: fn(u32) -> u32| (0..RANKS).map(label).collect::<Vec<_>>();
    let layouts = [
        ("8 a host", vec![labels(|rank| rank / 8)]),
        ("8 a host, dealt round", vec![labels(|rank| rank % (RANKS / 8))]),
        ("7 or 8 a host", vec![labels(|rank| rank * 2 / 15)]),
        ("64 a host, 4 levels", vec![labels(|rank| rank / 64), labels(|rank| rank / 32), labels(|rank| rank / 8)]),
    ];
    for (name, levels) in layouts {
        let started = Instant::now();
        let layout = Layout::new(&levels.iter().map(Vec::as_slice).collect::<Vec<_>>()).expect("levels are alike");
        println!("{name}: the layout takes {:.0} ms", started.elapsed().as_secs_f64() * 1e3);
        let cluster = Cluster { layout, cpus: 64, rails: 1 };
        for (bytes, forced) in [(8, None), (16 << 20, None), (1 << 30, Algorithm::named("ring"))] {
            let (collective, constraints) =
                (Collective::Allreduce, Constraints { flat: false, levels: &[forced, None] });
            let choose = || cluster.choose(&Query { collective, ranks: RANKS, bytes, widening: 1 }, &constraints);
            let time = |rank| {
                let started = Instant::now();
                black_box(choose().schedule(&Task { collective, ranks: RANKS, rank, root: 0 }, Some(&cluster.layout)));
                started.elapsed().as_secs_f64() * 1e6
            };
            let mut times: Vec<_> = (0..RANKS).step_by(9973).map(time).collect();
            times.sort_by(f64::total_cmp);
            let (median, most) = (times[times.len() / 2], times[times.len() - 1]);
            println!("  {bytes:>10} bytes: median {median:.0} us, at most {most:.0} us, {}", choose());
        }
    }
}

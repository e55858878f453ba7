//! What follows from where ranks are bound. Each rank is shown a machine of its own, so two CPUs can be any number.

use tutti_mock_cuda::sysfs::Tree;
use tutti_reduce::bf16;
use tutti_runtime::{Call, Collective, Communicator, DataType, ErrorKind, Settings, UniqueId};
use tutti_topology::affinity;
use tutti_topology::memory::node_at;

use crate::collectives::cases;
use crate::job::{allreduce, call, each, processes, run, settings, skip};

/// Makes this thread seem to be confined to `node`, whichever CPUs it has, and perhaps to the one cache there.
fn confine(settings: &mut Settings, node: u32, has_cache: bool) -> Tree {
    let tree = Tree::empty();
    tree.file("sys/devices/system/cpu/online", "0-8191");
    tree.file("sys/devices/system/node/online", format!("{node},1023"));
    tree.file(&format!("sys/devices/system/node/node{node}/cpulist"), "0-8191");
    if has_cache {
        let cache = format!("sys/devices/system/cpu/cpu{}/cache/index3", affinity::current().first().unwrap());
        tree.file(&format!("{cache}/level"), 3);
        tree.file(&format!("{cache}/shared_cpu_list"), "0-8191");
    }
    settings.set("sysroot", tree.path().to_str().unwrap()).unwrap();
    tree
}

/// For each range of this process's arena that is placed on `node`, how many pages it has there.
fn placed_pages(node: u32) -> Vec<usize> {
    let (maps, here) = (std::fs::read_to_string("/proc/self/numa_maps").unwrap(), format!("N{node}="));
    let placed = maps.lines().filter(|line| line.contains(&format!(" prefer:{node} file=/memfd:tutti")));
    placed.map(|line| line.split(' ').find_map(|word| word.strip_prefix(&here)?.parse().ok()).unwrap_or(0)).collect()
}

#[test]
fn rings_and_slots_are_on_their_readers_node() {
    let Ok(real) = node_at(&0) else { return skip("this sandbox forbids its calls") };
    processes(2, &[("copy", "streamed")], |mut settings| {
        // The kernel refuses the node that does not exist, which must do no harm.
        let node = [real, 900][settings.rank.unwrap() as usize];
        let _tree = confine(&mut settings, node, false);
        let comm = Communicator::from_env(&settings).unwrap().split(Some(0), -i64::from(node)).unwrap().unwrap();
        // A barrier would use the board, and open no ring.
        run(&comm, &call(Collective::Scan, 1, &[1], &mut [0])).unwrap();
        let rings = placed_pages(real);
        assert_eq!(allreduce(&comm, &vec![3; 1 << 18]).unwrap(), vec![6; 1 << 18]);
        let all: usize = placed_pages(real).iter().sum();
        if node == real {
            assert_eq!((rings, all), (vec![], 0));
        } else {
            assert!(matches!(rings[..], [pages] if (1..all).contains(&pages)), "{rings:?}, and then {all} pages");
        }
    });
}

/// Runs a rank for each word, which has its host, its node, and whether it is confined to a cache.
fn bound<T: Send>(ranks: &str, pairs: &[(&str, &str)], body: impl Fn(Communicator) -> T + Sync) -> Vec<T> {
    let (id, size) = (UniqueId::generate(&settings(pairs)).unwrap(), ranks.split(' ').count());
    each(ranks.split(' ').enumerate(), |(rank, word)| {
        let mut settings = settings(&[pairs, &[("host_id", &word[..1])]].concat());
        let _tree = confine(&mut settings, 900 + word[1..2].parse::<u32>().unwrap(), word.ends_with('c'));
        body(Communicator::join(&id, rank, size, &settings).unwrap())
    })
}

fn stages(comm: &Communicator) -> usize {
    comm.algorithm(&call(Collective::Allreduce, 1000, &[], &mut [])).unwrap().split(',').count()
}

const ONE_HOST: &str = "a0c a0c a0- a1c a1- a1-";

#[test]
fn the_setting_or_the_table_makes_levels_of_nodes_and_caches() {
    let table = tempfile::NamedTempFile::new().unwrap();
    let rule = "['allreduce', 1, 6, 'any', 'any', 0, 'auto', 'leaders(one_shot,one_shot,one_shot)']";
    std::fs::write(&table, format!("version = 1\nmachine = 'any'\nrules = [{rule}]")).unwrap();
    let tuned = ("table", table.path().to_str().unwrap());
    let cases: [(_, &[_], _); 8] = [
        (ONE_HOST, &[], 1),
        (ONE_HOST, &[tuned], 3),
        (ONE_HOST, &[tuned, ("levels", "off")], 1),
        (ONE_HOST, &[("levels", "numa")], 3),
        (ONE_HOST, &[("levels", "L3")], 5),
        (ONE_HOST, &[("levels", "l3"), ("hierarchy", "off")], 1),
        ("a0c a1c", &[("levels", "l3")], 1),
        ("a0c a0c a1c b0c b1c", &[("levels", "l3")], 5),
    ];
    for (ranks, pairs, expected) in cases {
        assert!(bound(ranks, pairs, |comm| stages(&comm)).iter().all(|&it| it == expected), "{ranks}: {pairs:?}");
    }
    let parts = bound(ONE_HOST, &[("levels", "numa")], |comm| {
        [comm.rank() / 3, comm.rank() % 2].map(|color| stages(&comm.split(Some(color as u32), 0).unwrap().unwrap()))
    });
    assert_eq!(parts, [[1, 3]; 6]);
}

#[test]
fn calls_over_levels_match_the_reference_and_narrow_floats_round_once() {
    for (seed, ranks) in (400..).zip([ONE_HOST, "a1- a0c a1c a0- a0c", "a0c b0c a0c a1c b1c a0- b1c"]) {
        let mut cases = cases(seed, Collective::ALL.into(), 60);
        let is_narrow = |data_type| matches!(data_type, DataType::Bf16 | DataType::F8E4M3 | DataType::F8E5M2);
        cases.retain(|case| case.count <= 20_000 && !(ranks.contains('b') && is_narrow(case.data_type)));
        bound(ranks, &[("levels", "l3")], |comm| cases.iter().for_each(|case| case.check(&comm)));
    }
    let sums = bound(ONE_HOST, &[("levels", "l3")], |comm| {
        // Bf16 does not hold 257.
        let (input, mut output) = (bf16::from_f32([256.0, 1.0, 0.0, -256.0, 0.0, 0.0][comm.rank()]), bf16::ZERO);
        let (input, result) = ((&raw const input).cast(), (&raw mut output).cast());
        let base = call(Collective::Allreduce, 1, &[], &mut []);
        run(&comm, &Call { data_type: DataType::Bf16, input, output: result, ..base }).unwrap();
        output.to_f32()
    });
    assert_eq!(sums, [1.0; 6]);
}

#[test]
fn a_sysroot_that_is_none_ends_start_up_on_every_rank() {
    let id = UniqueId::generate(&settings(&[])).unwrap();
    for error in each(["/", "/nonesuch"].into_iter().enumerate(), |(rank, root)| {
        Communicator::join(&id, rank, 2, &settings(&[("sysroot", root)])).err().unwrap()
    }) {
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Setting, Some(1)));
        assert!(error.to_string().contains("cannot read the directory /nonesuch"), "{error}");
    }
}

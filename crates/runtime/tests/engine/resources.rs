//! What a process holds. Each test has processes of its own, so that it counts nothing else.

use tutti_runtime::{Collective, Communicator, DataType, SharedBuffer};

use crate::job::{DONE, Launcher, allreduce, as_rank, barrier, call, eventually, finish, processes, run};

const BUDGET: usize = 16 << 20;

pub fn count(folder: &str) -> usize {
    std::fs::read_dir(format!("/proc/self/{folder}")).unwrap().count()
}

/// Descriptors, threads and shared mappings.
fn holdings() -> [usize; 3] {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    [count("fd"), count("task"), maps.matches("memfd:tutti").count()]
}

#[track_caller]
fn assert_holds_no_more_than(most: [usize; 3]) {
    assert!(
        eventually(|| holdings().iter().zip(most).all(|(&held, most)| held <= most)),
        "{:?} is past {most:?}",
        holdings()
    );
}

/// The bytes of this process's private memory, and of its arena whoever has touched them.
fn own_bytes() -> usize {
    use std::os::unix::fs::MetadataExt;
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let private: usize = status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    // A process keeps only its own arena open.
    let files = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let arenas = files.filter(|path| path.read_link().is_ok_and(|name| name.as_os_str() == "/memfd:tutti (deleted)"));
    private * 1024 + arenas.map(|path| path.metadata().unwrap().blocks() as usize * 512).sum::<usize>()
}

#[track_caller]
fn assert_within_budget(comm: &Communicator, before: usize) {
    let held = own_bytes() - before;
    if comm.rank() == 0 {
        eprintln!("{} ranks: rank 0 holds {:.1} MiB", comm.size(), held as f64 / f64::from(1 << 20));
    }
    assert!(held <= BUDGET, "rank {} holds {held} bytes", comm.rank());
}

#[test]
fn a_single_rank_opens_nothing() {
    processes(1, &[], |settings| {
        let before = holdings();
        let comm = Communicator::from_env(&settings).unwrap();
        let child = comm.split(Some(0), 0).unwrap().unwrap();
        assert_eq!((allreduce(&child, &[3; 9000]).unwrap(), holdings()), (vec![3; 9000], before));
    });
}

#[test]
fn sixty_four_ranks_stay_within_the_budget_under_every_algorithm() {
    processes(64, &[("copy", "cached")], |mut settings| {
        const COUNT: usize = 1 << 20;
        let (input, mut output) = (vec![1; COUNT], vec![1; COUNT]);
        let before = own_bytes();
        let comms = ["auto", "ring", "rabenseifner", "double_binary_tree", "bruck"].map(|algorithm| {
            settings.set("algorithm", algorithm).unwrap();
            let comm = Communicator::from_env(&settings).unwrap();
            run(&comm, &call(Collective::Alltoall, COUNT / 64, &input, &mut output)).unwrap();
            // Bytes of 1, 0, 0, 0 are tiny bf16 values, whose partial sums take twice the room.
            let mut sum = call(Collective::Allreduce, COUNT * 2, &input, &mut output);
            sum.data_type = DataType::Bf16;
            run(&comm, &sum).unwrap();
            assert!(output.iter().all(|&sum| sum == 64));
            comm
        });
        assert_within_budget(&comms[0], before);
    });
}

fn three_thousand_communicators(ranks: usize, used_every: usize) {
    processes(ranks, &[], |settings| {
        let before = own_bytes();
        let world = Communicator::from_env(&settings).unwrap();
        barrier(&world).unwrap();
        let opened = holdings();
        let comms: Vec<_> = (0..3000).map(|_| world.split(Some(0), 0).unwrap().unwrap()).collect();
        for comm in comms.iter().step_by(used_every) {
            assert_eq!(allreduce(comm, &[1; 20]).unwrap(), [ranks as u32; 20]);
        }
        assert_holds_no_more_than(opened);
        assert_within_budget(&world, before);
        barrier(&world).unwrap();
    });
}

#[test]
fn three_thousand_idle_communicators_of_sixty_four_ranks_fit() {
    three_thousand_communicators(64, 2999);
}

#[test]
fn three_thousand_communicators_of_two_ranks_fit_after_use() {
    three_thousand_communicators(2, 1);
}

#[test]
fn a_thousand_communicators_leave_nothing_behind_however_they_end() {
    as_rank(&[], |settings| {
        let cycle = |at: usize| {
            let comm = Communicator::from_env(&settings).unwrap();
            assert_eq!(allreduce(&comm, &[1; 500]).unwrap(), [3; 500]);
            match at % 10 {
                0 => comm.abort(),
                1 => barrier(&comm.recover().unwrap().0).unwrap(),
                _ => {}
            }
        };
        let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let before = holdings();
        // The C library keeps the stacks and heaps of threads that have ended, for the next.
        (0..100).for_each(cycle);
        let warm = mappings();
        (0..900).for_each(cycle);
        assert_holds_no_more_than(before);
        assert!(mappings() <= warm + 8, "{warm} mappings have become {}", mappings());
    });
    assert_eq!(finish(Launcher::new(3).spawn(2)), [DONE; 3]);
}

#[test]
fn creating_and_destroying_leaves_nothing_behind() {
    processes(2, &[], |settings| {
        let before = holdings();
        let cycle = || {
            let comm = Communicator::from_env(&settings).unwrap();
            let _buffer = SharedBuffer::new(1 << 20).unwrap();
            assert_eq!(allreduce(&comm, &[1; 500]).unwrap(), [2; 500]);
        };
        (0..100).for_each(|_| cycle());
        assert_holds_no_more_than(before);

        // With a communicator alive the arena stays, and its records must be reused.
        let kept = Communicator::from_env(&settings).unwrap();
        (0..300).for_each(|_| cycle());
        let (bytes, held) = (own_bytes(), holdings());
        (0..1000).for_each(|_| cycle());
        assert!(own_bytes() < bytes + (256 << 10));
        assert_holds_no_more_than(held);
        barrier(&kept).unwrap();
    });
}

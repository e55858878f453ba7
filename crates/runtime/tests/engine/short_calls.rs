//! What a short call among many ranks on a host costs, counted and not timed.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use tutti_plan::{Constraints, CostModel, Placement, Query};
use tutti_runtime::{Collective, Communicator, Drive, Work};

use crate::job::{call, processes, run, settings, threads};

/// The cache lines of this process's arenas that hold anything, by file and offset.
fn shared_lines() -> HashMap<(std::path::PathBuf, u64), [u8; 64]> {
    let files = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let arenas = files.filter(|path| path.read_link().is_ok_and(|name| name.as_os_str() == "/memfd:tutti (deleted)"));
    let mut lines = HashMap::new();
    for path in Vec::from_iter(arenas) {
        let file = std::fs::File::open(&path).unwrap();
        let mut end = 0;
        while let Ok(start) = rustix::fs::seek(&file, SeekFrom::Data(end)) {
            end = rustix::fs::seek(&file, SeekFrom::Hole(start)).unwrap();
            let mut bytes = vec![0; (end - start) as usize];
            file.read_exact_at(&mut bytes, start).unwrap();
            let filled = (start..).step_by(64).zip(bytes.as_chunks().0).filter(|(_, line)| **line != [0; 64]);
            lines.extend(filled.map(|(offset, &line)| ((path.clone(), offset), line)));
        }
    }
    lines
}

/// Runs `body` with the processor's trap flag set, and counts the traps.
#[cfg(target_arch = "x86_64")]
fn instructions(body: impl FnOnce()) -> Option<usize> {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static TRAPS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        TRAPS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only counts, and the flag is cleared again.
    unsafe {
        libc::signal(libc::SIGTRAP, count as *const () as libc::sighandler_t);
        std::arch::asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq");
        body();
        std::arch::asm!("pushfq", "and qword ptr [rsp], ~0x100", "popfq");
    }
    Some(TRAPS.swap(0, Ordering::Relaxed))
}

#[cfg(not(target_arch = "x86_64"))]
fn instructions(body: impl FnOnce()) -> Option<usize> {
    body();
    crate::job::skip("counting instructions needs x86-64");
    None
}

/// Makes an allreduce of two numbers from one thread. Rank 0 comes last, and so never waits. Returns its instructions.
fn allreduce_in_turn(comms: &[Communicator], round: u32) -> Option<usize> {
    let mut outputs = vec![[0; 2]; comms.len()];
    let input = [round; 2];
    let calls = Vec::from_iter(outputs.iter_mut().map(|output| call(Collective::Allreduce, 2, &input, output)));
    // SAFETY: the buffers outlive the waits.
    let start = |rank: usize| unsafe { comms[rank].start(Work::Collective(calls[rank].clone()), Drive::Caller) };
    let requests = Vec::from_iter((1..comms.len()).map(|rank| start(rank).unwrap()));
    assert!(requests.iter().all(|request| request.test().is_none()));
    let counted = instructions(|| run(&comms[0], &calls[0]).unwrap());
    requests.iter().for_each(|request| _ = request.wait().unwrap());
    assert!(outputs.iter().all(|&sum| sum == [round * comms.len() as u32; 2]));
    counted
}

#[test]
fn the_lines_written_and_the_instructions_grow_only_with_the_ranks() {
    processes(1, &[], |_| {
        for ranks in [2, 4, 8, 16, 32, 64] {
            let comms = threads(ranks, &settings(&[("algorithm", "one_shot"), ("transports", "shm")]), |comm| comm);
            allreduce_in_turn(&comms, 1);
            let before = shared_lines();
            let counted = allreduce_in_turn(&comms, 2);
            let written = shared_lines().iter().filter(|&(place, line)| before.get(place) != Some(line)).count();
            eprintln!("{ranks} ranks write {written} shared lines, and one runs {counted:?} instructions");
            // Each rank writes one line of its post. Two more are its call log, which nobody reads unless a call hangs.
            assert_eq!(written, 3 * ranks);
            // The tests' build is optimised less than a release, and has debug assertions.
            assert!(counted.is_none_or(|counted| counted <= 1500 + 200 * ranks));
        }
    });
}

#[test]
fn the_cost_model_gives_sixteen_ranks_on_sixteen_cores_the_board() {
    for collective in [Collective::Allreduce, Collective::Allgather, Collective::Barrier] {
        let query = Query { collective, ranks: 16, bytes: 64, widening: 1 };
        assert_eq!(Placement::one_host(16, 16).cheapest(&query, &Constraints::default()).to_string(), "one_shot");
    }
}

//! Send and receive.

use tutti_runtime::{
    Communicator, DataType, Drive, ErrorKind, Incoming, Meaning, Outgoing, Request, Result, Work, wait_all,
};

use crate::job::{barrier, each, placed, processes, settings};

/// Runs `body` on one host, and again with the ranks dealt out over two.
fn near_and_far(ranks: usize, body: impl Fn(Communicator) + Sync) {
    for hosts in [1, 2] {
        placed(&Vec::from_iter((0..ranks).map(|rank| rank % hosts)), &settings(&[]), &body);
    }
}

/// All callers wait before their buffers go.
fn start(comm: &Communicator, work: Work) -> Result<Request> {
    // SAFETY: as just said.
    unsafe { comm.start(work, Drive::Caller) }
}

pub fn try_send(comm: &Communicator, data: &[u32], to: usize, tag: u32) -> Result<Request> {
    let (data, count) = (data.as_ptr().cast(), data.len());
    start(comm, Work::Send(Outgoing { data, count, data_type: DataType::U32, meaning: Meaning::NUMBER, to, tag }))
}

pub fn send(comm: &Communicator, data: &[u32], to: usize, tag: u32) -> Request {
    try_send(comm, data, to, tag).unwrap()
}

pub fn post(comm: &Communicator, room: &mut [u32], from: Option<usize>, tag: Option<u32>) -> Result<Request> {
    let (data, count) = (room.as_mut_ptr().cast(), room.len());
    start(
        comm,
        Work::Receive(Incoming {
            data,
            count,
            data_type: DataType::U32,
            meaning: Meaning::NUMBER,
            from,
            tag,
            exact: false,
        }),
    )
}

/// The sender, tag and contents of a message of at most `most` elements.
pub fn receive(
    comm: &Communicator,
    most: usize,
    from: Option<usize>,
    tag: Option<u32>,
) -> Result<(usize, u32, Vec<u32>)> {
    let mut room = vec![0; most];
    let status = post(comm, &mut room, from, tag)?.wait()?;
    room.truncate(status.count);
    Ok((status.source, status.tag, room))
}

fn text(from: usize, count: usize) -> Vec<u32> {
    (0..count).map(|at| (at * 31 + from * 7 + count) as u32).collect()
}

const COUNTS: [usize; 9] = [0, 1, 28, 29, 8192, 8193, 3, 700_001, 100];

fn everybody_writes_to_everybody(comm: Communicator) {
    let (texts, ranks) = (COUNTS.map(|count| text(comm.rank(), count)), 0..comm.size());
    let sends: Vec<_> = ranks.clone().flat_map(|to| texts.each_ref().map(|text| send(&comm, text, to, 5))).collect();
    for from in ranks {
        for count in COUNTS {
            assert!(receive(&comm, 700_001, Some(from), Some(5)).unwrap() == (from, 5, text(from, count)));
        }
    }
    wait_all(&sends).unwrap();
}

#[test]
fn messages_of_all_sizes_keep_their_order_between_threads_and_to_oneself() {
    for ranks in [1, 2, 5] {
        near_and_far(ranks, everybody_writes_to_everybody);
    }
}

#[test]
fn messages_of_all_sizes_keep_their_order_between_processes() {
    processes(3, &[], |mut settings| {
        for single_copy in ["true", "false"] {
            settings.set("single_copy", single_copy).unwrap();
            everybody_writes_to_everybody(Communicator::from_env(&settings).unwrap());
        }
    });
}

#[test]
fn tags_let_a_later_message_be_taken_first() {
    near_and_far(2, |comm| {
        let texts = COUNTS.map(|count| text(0, count));
        if comm.rank() == 0 {
            return wait_all(&Vec::from_iter((0..).zip(&texts).map(|(tag, text)| send(&comm, text, 1, tag)))).unwrap();
        }
        for (tag, text) in texts.iter().enumerate().rev() {
            assert!(receive(&comm, text.len(), Some(0), Some(tag as u32)).unwrap().2 == *text);
        }
    });
}

#[test]
fn any_source_hears_everybody_once() {
    near_and_far(6, |comm| {
        if comm.rank() > 0 {
            return send(&comm, &text(comm.rank(), comm.rank() * 3000), 0, comm.rank() as u32 + 10)
                .wait()
                .map(drop)
                .unwrap();
        }
        let mut heard: Vec<_> = (1..6).map(|_| receive(&comm, 20_000, None, None).unwrap()).collect();
        heard.sort();
        assert!(heard == Vec::from_iter((1..6).map(|from| (from, from as u32 + 10, text(from, from * 3000)))));
    });
}

#[test]
fn small_sends_do_not_wait_for_a_receiver_that_is_in_a_collective() {
    near_and_far(2, |comm| {
        for at in (0..200).filter(|_| comm.rank() == 0) {
            send(&comm, &[at], 1, 0).wait().unwrap();
        }
        barrier(&comm).unwrap();
        for at in (0..200).filter(|_| comm.rank() == 1) {
            assert_eq!(receive(&comm, 1, Some(0), None).unwrap().2, [at]);
        }
    });
}

#[test]
fn a_flood_waits_for_the_receiver_rather_than_fill_its_memory() {
    near_and_far(2, |comm| {
        let page = text(0, 1024);
        let sends = Vec::from_iter((0..2000).filter(|_| comm.rank() == 0).map(|_| send(&comm, &page, 1, 0)));
        if comm.rank() == 0 {
            // This one follows the flood, so the receiver has seen all of it by the time that it answers.
            send(&comm, &[], 1, 1).wait().unwrap();
            receive(&comm, 0, Some(1), None).unwrap();
            let gone = sends.iter().filter(|send| send.test().is_some()).count();
            assert!((1..=64).contains(&gone), "{gone} pages went unasked");
        } else {
            receive(&comm, 0, Some(0), Some(1)).unwrap();
            send(&comm, &[], 0, 0).wait().unwrap();
        }
        barrier(&comm).unwrap();
        for _ in (0..2000).filter(|_| comm.rank() == 1) {
            assert!(receive(&comm, 1024, Some(0), Some(0)).unwrap().2 == page);
        }
        wait_all(&sends).unwrap();
    });
}

#[test]
fn one_thread_sends_while_another_waits_to_receive() {
    for ranks in [1, 2] {
        near_and_far(ranks, |comm| {
            let peer = (comm.rank() + 1) % ranks;
            each([false, true], |sends| {
                for count in COUNTS {
                    if sends {
                        std::thread::sleep(std::time::Duration::from_millis(5));
                        send(&comm, &text(comm.rank(), count), peer, 0).wait().unwrap();
                    } else {
                        assert!(receive(&comm, count, Some(peer), None).unwrap().2 == text(peer, count));
                    }
                }
            });
        });
    }
}

#[test]
fn a_message_that_does_not_fit_is_a_mismatch_on_both_sides() {
    near_and_far(2, |comm| {
        let error = match comm.rank() {
            0 => send(&comm, &text(0, 50_000), 1, 9).wait().unwrap_err(),
            _ => receive(&comm, 10, Some(0), None).unwrap_err(),
        };
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_eq!(error.to_string(), "rank 0 sent 50000 u32 with tag 9, but rank 1 is receiving 10 u32");
    });
}

#[test]
fn a_rank_leaves_as_soon_as_it_lets_go_whatever_the_progress_thread_holds() {
    processes(3, &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        if comm.rank() == 1 {
            let mut room = [0u32];
            let (data, data_type) = (room.as_mut_ptr().cast(), DataType::U32);
            let work = Work::Receive(Incoming {
                data,
                count: 1,
                data_type,
                meaning: Meaning::NUMBER,
                from: Some(1),
                tag: None,
                exact: true,
            });
            // SAFETY: the room outlives the wait.
            let request = unsafe { comm.start(work, Drive::Background) }.unwrap();
            std::thread::sleep(std::time::Duration::from_millis(20));
            send(&comm, &[5], 1, 0).wait().and(request.wait()).unwrap();
            return assert_eq!(room, [5]);
        }
        let error = receive(&comm, 1, Some(1), None).unwrap_err();
        assert!(error.to_string().contains("rank 1 has left"), "{error}");
    });
}

#[test]
fn credit_is_counted_right_past_two_to_the_thirty_two() {
    // On one thread, so each send ends only if it has gone on credit.
    let (comms, mut page) = (placed(&[0, 0], &settings(&[("timeout", "5")]), |comm| comm), vec![0; 8192]);
    for at in 0..135_000 {
        page[8191] = at;
        send(&comms[0], &page, 1, 0).wait().unwrap();
        page[8191] = u32::MAX;
        post(&comms[1], &mut page, Some(0), None).unwrap().wait().unwrap();
        assert_eq!(page[8191], at);
    }
}

#[test]
fn a_message_goes_to_the_oldest_receive_that_wants_it_whatever_the_wildcards() {
    near_and_far(2, |comm| {
        let patterns = [(Some(0), Some(9)), (None, Some(5)), (Some(0), Some(5)), (None, None), (Some(0), None)];
        let mut rooms = [[0]; 5];
        let posts = rooms.iter_mut().zip(patterns).filter(|_| comm.rank() == 1);
        let requests = Vec::from_iter(posts.map(|(room, (from, tag))| post(&comm, room, from, tag).unwrap()));
        barrier(&comm).unwrap();
        if comm.rank() == 0 {
            (1..).zip([5, 7, 5, 9, 9]).for_each(|(number, tag)| _ = send(&comm, &[number], 1, tag).wait().unwrap());
        } else {
            wait_all(&requests).unwrap();
            assert_eq!(rooms, [[4], [1], [3], [2], [5]]);
        }
    });
}

#[test]
fn blocking_messages_keep_their_order_at_every_length() {
    near_and_far(2, |comm| {
        let peer = 1 - comm.rank();
        // Enough rounds for the longest to be tried with every way to copy.
        for (round, length) in (0..500).zip([0, 1, 28, 29, 8192, 8193, 70_000].into_iter().cycle()) {
            let data = vec![round; length];
            let give =
                |data: &[u32], tag| Work::Send(Outgoing::new(data.as_ptr(), data.len(), DataType::U32, peer, tag));
            let take = |room: &mut [u32], tag| {
                Work::Receive(Incoming::new(room.as_mut_ptr(), room.len(), DataType::U32, Some(peer), tag))
            };
            // SAFETY: the buffers outlive the calls.
            let run = |work| unsafe { comm.run_message(&work) }.unwrap();
            if round as usize % 2 == comm.rank() {
                run(give(&[round], 1));
                run(give(&data, 2));
                continue;
            }
            let (mut short, mut long) = ([0], vec![0; length + 1]);
            let counts = match round % 3 {
                0 => [run(take(&mut short, None)).count, run(take(&mut long, None)).count],
                _ => {
                    let later = run(take(&mut long, Some(2))).count;
                    [run(take(&mut short, Some(1))).count, later]
                }
            };
            assert!(counts == [1, length] && short == [round] && long[..length] == data);
        }
    });
}

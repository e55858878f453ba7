//! What an engine outside the runtime relies on.

use std::time::{Duration, Instant};

use tutti_runtime::{
    Collective, Communicator, DataType, DeviceCallLog, Error, ErrorKind, Incoming, Meaning, Outgoing, SharedBuffer,
    Signature, Work, wait_all,
};

use crate::faults::assert_names;
use crate::job::{DONE, KILLED, allreduce, barrier, call, die_after, idle_error, on_any_hosts, processes_on_any_hosts};
use crate::messages::{receive, send};
use crate::timeouts::TIMEOUT;

fn announce(comm: &Communicator, sequence: u64, count: usize) -> DeviceCallLog {
    let track = comm.device_call_log();
    track.announce(sequence, Signature::of(&call(Collective::Allreduce, count, &[], &mut [])));
    track
}

fn stall(track: &DeviceCallLog, collective: Option<u64>, waits_for: &[usize]) -> Error {
    let since = Instant::now();
    let look = || {
        std::thread::sleep(Duration::from_millis(5));
        assert!(since.elapsed() < Duration::from_secs(60));
        // As a monitor does, which must not look like progress.
        track.finished(collective.map_or(0, |sequence| sequence - 1));
        track.stalled(since, collective, waits_for)
    };
    std::iter::repeat_with(look).find_map(Result::err).unwrap()
}

#[test]
fn device_calls_that_differ_are_both_shown_however_many_numbers_were_skipped() {
    on_any_hosts(3, &[], |comm, _| {
        barrier(&comm).unwrap();
        announce(&comm, 1 + comm.rank() as u64, 4);
        let track = announce(&comm, 1 << 32, 5 + comm.rank() / 2);
        let text = stall(&track, Some(1 << 32), &[(comm.rank() + 1) % 3]).to_string();
        assert!(text.contains("rank 2 called allreduce(6 u32") && text.contains("called allreduce(5 u32"), "{text}");
        assert_eq!(barrier(&comm).unwrap_err().to_string(), text);
    });
}

#[test]
fn a_device_timeout_names_the_absent_rank_and_its_last_device_call() {
    on_any_hosts(3, &[], |comm, together| {
        barrier(&comm).unwrap();
        comm.set_timeout(TIMEOUT).unwrap();
        announce(&comm, 6, 4).finished(6);
        if comm.rank() != 2 {
            let error = stall(&announce(&comm, 7, 5), Some(7), &[comm.rank() + 1]);
            assert_names(
                &error,
                ErrorKind::Timeout,
                2,
                "(its last collective: allreduce(4 u32, sum), number 6) to reach",
            );
        }
        together.wait();
    });
}

#[test]
fn a_death_among_device_calls_shows_the_last_of_those() {
    processes_on_any_hosts(&[DONE, DONE, KILLED], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let track = announce(&comm, 6, 4);
        let _ = barrier(&comm);
        let error = match comm.rank() {
            0 => idle_error(&comm),
            1 => stall(&track, Some(6), &[2]),
            _ => die_after(300),
        };
        // What a rank on another host last did is not known.
        let call =
            if comm.spans_hosts() { "" } else { " (its last collective on a GPU: allreduce(4 u32, sum), number 6)" };
        assert_names(&error, ErrorKind::PeerLost, 2, &format!("has died{call}"));
    });
}

#[test]
fn a_failure_from_outside_reaches_idle_and_stalled_ranks() {
    on_any_hosts(3, &[], |comm, _| {
        let error = match comm.rank() {
            0 => comm.fail(Error::blaming(0, ErrorKind::System, "rank 0 lost its GPU")),
            1 => stall(&comm.device_call_log(), None, &[2]),
            _ => idle_error(&comm),
        };
        assert_names(&error, ErrorKind::System, 0, "rank 0 lost its GPU");
    });
}

#[test]
fn proxied_messages_match_only_each_other_and_never_time_out() {
    on_any_hosts(2, &[], |comm, together| {
        let (peer, data, mut room, data_type) =
            (1 - comm.rank(), vec![3u32; 99_000], vec![0u32; 99_000], DataType::U32);
        let incoming = Incoming {
            data: room.as_mut_ptr().cast(),
            count: 99_000,
            data_type,
            meaning: Meaning::NUMBER,
            from: Some(peer),
            tag: Some(1),
            exact: true,
        };
        // SAFETY: both buffers outlive the waits.
        let proxy = |work| unsafe { comm.start_for_proxy(work) };
        assert!(proxy(Work::Receive(Incoming { from: None, ..incoming })).is_err());
        let received = proxy(Work::Receive(incoming)).unwrap();
        send(&comm, &[8], peer, 1).wait().unwrap();
        comm.set_timeout(Duration::from_millis(50)).unwrap();
        assert!(received.wait_for(Duration::from_millis(400)).is_none());
        comm.set_timeout(Duration::from_secs(60)).unwrap();
        together.wait();
        let sent = proxy(Work::Send(Outgoing {
            data: data.as_ptr().cast(),
            count: 99_000,
            data_type,
            meaning: Meaning::NUMBER,
            to: peer,
            tag: 1,
        }));
        assert_eq!(receive(&comm, 1, None, None).unwrap().2, [8]);
        wait_all(&[received, sent.unwrap()]).unwrap();
        assert!(room == data);
    });
}

#[test]
fn a_view_shows_a_neighbours_buffer_even_after_its_death() {
    processes_on_any_hosts(&[KILLED, DONE, DONE], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let buffers = [1, 2].map(|_| SharedBuffer::new(5000).unwrap());
        // SAFETY: the buffer has these bytes.
        unsafe { buffers[1].as_ptr().write_bytes(7 + comm.rank() as u8, 5000) };
        let place =
            allreduce(&comm, &[if comm.rank() == 0 { buffers[1].place() as u32 } else { 0 }]).unwrap()[0].into();
        (comm.rank() == 0).then(|| die_after(300));
        idle_error(&comm);
        // SAFETY: a view has its length.
        let seen = comm
            .view(0, place, 5000)
            .map(|view| unsafe { std::slice::from_raw_parts(view.as_ptr(), view.len()) }.to_vec());
        assert!(seen == (comm.hosts()[comm.rank()] == comm.hosts()[0]).then(|| vec![7; 5000]));
        assert!(comm.view(0, place, 1 << 20).is_none() && comm.view(3, 0, 1).is_none());
    });
}

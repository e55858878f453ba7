//! Loom's checks of the shared-memory protocols: the library's own source, over Loom's atomics.

#[path = "../../src/shm/lending.rs"]
mod lending;
#[allow(dead_code)]
#[path = "../../src/shm/notifier.rs"]
mod notifier;
#[path = "../../src/shm/post.rs"]
mod post;
#[allow(dead_code)]
#[path = "../../src/shm/ring.rs"]
mod ring;
#[path = "../../src/shm/slot.rs"]
mod slot;
mod sync;

// Loom's threads take turns on one real thread.
use std::rc::Rc;
use std::time::Duration;

use lending::Lending;
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, Ordering};
use loom::thread::{spawn, yield_now};
use notifier::{Notifier, SleepingFlag, wake_where};
use ring::Cursor;
use slot::Claim;

const CELLS: usize = 2;
type Ring = ring::Ring<CELLS>;

fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(check);
}

fn try_send(cursor: &mut Cursor, ring: &Ring, value: u32) -> bool {
    cursor.has_room(ring, CELLS as u32) && {
        // SAFETY: Loom reports any access that races with this one.
        cursor.back(ring).body.with_mut(|body| unsafe { (*body).fingerprint = value.into() });
        cursor.push(ring, value);
        true
    }
}

fn try_receive(cursor: &mut Cursor, ring: &Ring) -> Option<u32> {
    let label = cursor.peek(ring)?;
    // SAFETY: as in `try_send`.
    assert_eq!(cursor.front(ring).body.with(|body| unsafe { (*body).fingerprint }), u64::from(label));
    cursor.pop(ring);
    Some(label)
}

fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => yield_now(),
        }
    }
}

#[test]
fn a_ring_keeps_order_and_never_reuses_a_cell_early_even_as_counters_wrap() {
    for start in [0, 254, u32::MAX - 1] {
        model(move || {
            let ring = Rc::new(Ring::default());
            let (mut sender, mut receiver) = (Cursor::after(start, &ring), Cursor::after(start, &Ring::default()));
            let outbound = ring.clone();
            let sending =
                spawn(move || (1..=4).for_each(|n| spin(|| try_send(&mut sender, &outbound, n).then_some(()))));
            assert_eq!([(); 4].map(|()| spin(|| try_receive(&mut receiver, &ring))), [1, 2, 3, 4]);
            sending.join().unwrap();
        });
    }
}

#[test]
fn an_acknowledgement_in_a_flag_frees_a_cell_safely() {
    model(|| {
        let rings = Rc::new([Ring::default(), Ring::default()]);
        let trade = |rings: &[Ring; 2], side: usize| {
            let mut cursor = Cursor::default();
            for n in 1..=3 {
                // Each message acknowledges all but the latest, so a trader never finds its ring full.
                assert!(try_send(&mut cursor, &rings[side], n));
                assert_eq!(spin(|| try_receive(&mut cursor, &rings[1 - side])), n);
            }
        };
        let theirs = rings.clone();
        let peer = spawn(move || trade(&theirs, 1));
        trade(&rings, 0);
        peer.join().unwrap();
    });
}

#[derive(Default)]
struct Slot {
    claim: Claim,
    data: UnsafeCell<u32>,
}

impl Slot {
    fn fill(&self, value: u32) {
        // SAFETY: as in `try_send`.
        self.data.with_mut(|data| unsafe { *data = value });
    }

    fn read(&self) -> u32 {
        // SAFETY: as in `try_send`.
        self.data.with(|data| unsafe { *data })
    }
}

#[test]
fn a_slot_is_refilled_only_after_its_last_reader() {
    model(|| {
        let slot = Rc::new(Slot::default());
        assert!(slot.claim.take(7, 2));
        assert!(!slot.claim.is_idle());
        slot.fill(1);
        let readers = [slot.clone(), slot.clone()].map(|slot| {
            spawn(move || {
                assert_eq!(slot.read(), 1);
                slot.claim.release(false);
            })
        });
        if slot.claim.take(7, 1) {
            slot.fill(2);
        }
        readers.into_iter().for_each(|reader| reader.join().unwrap());
    });
}

#[test]
fn a_reader_and_the_owner_never_both_get_a_slot_back() {
    model(|| {
        let slot = Rc::new(Slot::default());
        assert!(slot.claim.take(7, 1));
        let theirs = slot.clone();
        let reader = spawn(move || {
            theirs.read();
            theirs.claim.release(true);
            theirs.claim.take(7, 1).then(|| theirs.fill(2)).is_some()
        });
        // Another communicator's end must not free it.
        slot.claim.reclaim(8);
        let owner_won = slot.claim.take(9, 1).then(|| slot.fill(3)).is_some();
        assert_ne!(reader.join().unwrap(), owner_won);
    });
}

#[test]
fn no_thread_reads_a_buffer_once_its_owner_has_withdrawn_it() {
    model(|| {
        let shared = Rc::new((Lending::default(), UnsafeCell::new(1)));
        let readers = [shared.clone(), shared.clone()].map(|shared| {
            spawn(move || {
                let (lending, buffer) = &*shared;
                if lending.pin() {
                    // SAFETY: as in `try_send`.
                    assert_eq!(buffer.with(|value| unsafe { *value }), 1);
                    lending.unpin();
                } else {
                    assert!(lending.is_withdrawn());
                }
            })
        });
        let (lending, buffer) = &*shared;
        lending.withdraw();
        // SAFETY: as in `try_send`.
        buffer.with_mut(|value| unsafe { *value = 2 });
        readers.into_iter().for_each(|reader| reader.join().unwrap());
    });
}

#[test]
fn another_process_never_trusts_bytes_from_after_a_withdrawal() {
    model(|| {
        // Its reads may race with the owner's writes, which a relaxed atomic stands for.
        let shared = Rc::new((Lending::default(), AtomicU32::new(1)));
        let theirs = shared.clone();
        let reader = spawn(move || {
            let (lending, buffer) = &*theirs;
            let value = buffer.load(Ordering::Relaxed);
            assert!(value == 1 || lending.was_withdrawn_during_read());
        });
        let (lending, buffer) = &*shared;
        lending.withdraw();
        buffer.store(2, Ordering::Relaxed);
        reader.join().unwrap();
    });
}

#[derive(Default)]
struct Sleeper {
    sleeping_flag: SleepingFlag,
    notifier: Notifier,
}

impl Sleeper {
    /// Loom's futex has no time limit, so a lost wake-up is reported as a deadlock.
    fn until(&self, mut attempt: impl FnMut() -> bool) {
        let mut done = false;
        while !done {
            self.notifier.sleep([&self.sleeping_flag].into_iter(), Duration::MAX, || {
                done = attempt();
                done
            });
        }
    }

    fn wake(&self) {
        wake_where([(&self.sleeping_flag, &self.notifier)].into_iter());
    }
}

#[test]
fn neither_a_message_nor_room_for_one_is_slept_through() {
    model(|| {
        let shared = Rc::new((Ring::default(), Sleeper::default(), Sleeper::default()));
        let theirs = shared.clone();
        let sending = spawn(move || {
            let ((ring, sender, receiver), mut cursor) = (&*theirs, Cursor::default());
            assert!(try_send(&mut cursor, ring, 1));
            receiver.wake();
            sender.until(|| cursor.has_room(ring, 1));
        });
        let ((ring, sender, receiver), mut cursor) = (&*shared, Cursor::default());
        receiver.until(|| try_receive(&mut cursor, ring) == Some(1));
        sender.wake();
        sending.join().unwrap();
    });
}

#[test]
fn a_waker_that_finds_the_flag_lowered_can_rely_on_the_one_who_lowered_it() {
    model(|| {
        let shared = Rc::new(([Ring::default(), Ring::default()], Sleeper::default()));
        let senders = [0, 1].map(|side| {
            let shared = shared.clone();
            spawn(move || {
                assert!(try_send(&mut Cursor::default(), &shared.0[side], 1));
                shared.1.wake();
            })
        });
        shared.1.until(|| shared.0.iter().all(|ring| Cursor::default().peek(ring).is_some()));
        senders.into_iter().for_each(|sender| sender.join().unwrap());
    });
}

#[test]
fn two_posts_used_in_turn_are_never_overwritten_while_they_are_read() {
    model(|| {
        let board = Rc::new(<[[post::Post<1>; 2]; 2]>::default());
        let take_turns = |board: &[[post::Post<1>; 2]; 2], side: usize| {
            for turn in 1..=3 {
                let [own, other] = [side, 1 - side].map(|rank| &board[rank][turn % 2]);
                // SAFETY: as in `try_send`.
                own.data.with_mut(|data| unsafe { *data = [turn as u8] });
                own.publish(turn as u64);
                spin(|| (other.stamp() == turn as u64).then_some(()));
                // SAFETY: as above.
                assert_eq!(other.data.with(|data| unsafe { *data }), [turn as u8]);
            }
        };
        let theirs = board.clone();
        let peer = spawn(move || take_turns(&theirs, 1));
        take_turns(&board, 0);
        peer.join().unwrap();
    });
}

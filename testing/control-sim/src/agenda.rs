//! What happens when, in one run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

/// It yields its tasks by time, and then in the order in which they were added.
pub struct Agenda<T> {
    /// Each with its time in nanoseconds, its number, and its place in `tasks`.
    order: BinaryHeap<Reverse<(u64, u64, usize)>>,
    tasks: Vec<Option<T>>,
    free: Vec<usize>,
    added: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { order: BinaryHeap::new(), tasks: Vec::new(), free: Vec::new(), added: 0 }
    }
}

impl<T> Agenda<T> {
    pub fn add(&mut self, time: Duration, task: T) {
        let place = self.free.pop().unwrap_or_else(|| {
            self.tasks.push(None);
            self.tasks.len() - 1
        });
        self.tasks[place] = Some(task);
        self.added += 1;
        self.order.push(Reverse((time.as_nanos().try_into().unwrap_or(u64::MAX), self.added, place)));
    }
}

impl<T> Iterator for Agenda<T> {
    type Item = (Duration, T);

    fn next(&mut self) -> Option<Self::Item> {
        let Reverse((time, _, place)) = self.order.pop()?;
        self.free.push(place);
        Some((Duration::from_nanos(time), self.tasks[place].take()?))
    }
}

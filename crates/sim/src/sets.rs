//! Disjoint sets of numbers.

pub(crate) struct Sets(Vec<u32>);

impl Sets {
    pub fn new(items: usize) -> Self {
        Self((0..items as u32).collect())
    }

    /// The lowest item of an item's set.
    pub fn leader(&mut self, mut item: u32) -> u32 {
        while self.0[item as usize] != item {
            self.0[item as usize] = self.0[self.0[item as usize] as usize];
            item = self.0[item as usize];
        }
        item
    }

    pub fn join(&mut self, items: [u32; 2]) {
        let [one, other] = items.map(|item| self.leader(item));
        self.0[one.max(other) as usize] = one.min(other);
    }

    /// The number of each item's set, and how many sets there are.
    pub fn numbers(self) -> (Vec<u32>, usize) {
        let mut numbers = self.0;
        let mut sets = 0;
        for item in 0..numbers.len() {
            let lower = numbers[item] as usize;
            numbers[item] = if lower == item { sets as u32 } else { numbers[lower] };
            sets += usize::from(lower == item);
        }
        (numbers, sets)
    }
}

//! The slots that a link read last. Their lines are in this core's cache, so they are the cheapest to fill.

/// A bounded stack that drops its oldest entry when it is full. `LEN` is a power of two.
pub struct Warm<T, const LEN: usize> {
    slots: [Option<T>; LEN],
    top: usize,
}

impl<T: Copy, const LEN: usize> Default for Warm<T, LEN> {
    fn default() -> Self {
        Self { slots: [None; LEN], top: 0 }
    }
}

impl<T: Copy, const LEN: usize> Warm<T, LEN> {
    #[inline(always)]
    pub fn push(&mut self, slot: T) {
        self.top = self.top.wrapping_add(1);
        self.slots[self.top % LEN] = Some(slot);
    }

    /// Skips the `resting` newest entries and takes the next one. `resting` must be less than `LEN`.
    #[inline(always)]
    pub fn pop(&mut self, resting: usize) -> Option<T> {
        let below = |depth: usize| self.top.wrapping_sub(depth) % LEN;
        let slot = self.slots[below(resting)].take()?;
        (0..resting).rev().for_each(|depth| self.slots.swap(below(depth + 1), below(depth)));
        self.top = self.top.wrapping_sub(1);
        Some(slot)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn is_a_bounded_stack_from_which_any_entry_can_be_taken() {
        let (mut warm, mut model) = (super::Warm::<u32, 8>::default(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for slot in 0..5000 {
            if random.bool() {
                warm.push(slot);
                model.insert(0, slot);
                model.truncate(8);
            } else {
                let resting = random.usize(..8);
                assert_eq!(warm.pop(resting), (resting < model.len()).then(|| model.remove(resting)));
            }
        }
    }
}

//! The channels. Two ranks of a communicator have up to one link on each.

use tutti_plan::MAX_LANES;

/// One for each lane of a schedule, two for the program's messages, and two for those that carry a GPU's data.
pub const CHANNELS: usize = MAX_LANES + 4;
/// The channel whose messages are a GPU's slots in pinned memory. They are long, and bypass the link's staging buffer.
pub const PINNED_CHANNEL: usize = CHANNELS - 1;

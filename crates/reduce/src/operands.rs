//! What a kernel reads and writes.

/// An input of [`Kernel::fold`](crate::Kernel::fold).
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The first element, at any alignment.
    pub data: *const u8,
    /// Whether this is a running result, taken as it is. Otherwise it is a raw input in the element type, which is
    /// widened and, under [`PremulSum`](crate::Operation::PremulSum), scaled. So the flag matters even where both have the same size.
    pub wide: bool,
}

/// An output of [`Kernel::fold`](crate::Kernel::fold).
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// The first element, at any alignment.
    pub data: *mut u8,
    /// Whether this gets the running result, in which a NaN may have any bits. Otherwise it gets the finished one:
    /// divided under [`Average`](crate::Operation::Average), then rounded to the element type.
    pub wide: bool,
}

/// The numbers that two of the operations need. The others ignore them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Factors {
    /// What [`PremulSum`](crate::Operation::PremulSum) multiplies raw inputs by: the bits of one element, zero-extended.
    pub scale: u64,
    /// What [`Average`](crate::Operation::Average) divides by. Zero counts as one.
    pub divisor: u32,
}

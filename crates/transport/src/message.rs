//! What travels on a link between hosts: messages, each a header and its bytes.

/// What a message starts with.
#[derive(Clone, Copy)]
pub struct Header {
    pub fingerprint: u64,
    pub bytes: usize,
}

/// The sender's latest collective, in words that only the runtime reads. It goes into the error for a wrong message.
#[derive(Clone, Copy)]
pub struct LatestCall {
    pub number: u64,
    pub kind: u64,
    pub count: u64,
}

impl LatestCall {
    /// For a sender that has called none, or does not say.
    pub const NONE: Self = Self { number: 0, kind: u64::MAX, count: 0 };
}

impl Header {
    /// The header's wire format.
    #[inline]
    pub(crate) fn words(self, call: LatestCall) -> [u64; 5] {
        [self.fingerprint, self.bytes as u64, call.number, call.kind, call.count]
    }

    #[inline]
    pub(crate) fn of([fingerprint, bytes, number, kind, count]: [u64; 5]) -> (Self, LatestCall) {
        (Self { fingerprint, bytes: bytes as usize }, LatestCall { number, kind, count })
    }

    /// What is left when `bytes` have been read, if anything.
    #[inline]
    pub(crate) fn after(self, bytes: usize) -> Option<Self> {
        Some(Self { bytes: self.bytes - bytes, ..self }).filter(|left| left.bytes > 0)
    }
}

/// A part of a message that is contiguous in the caller's memory, and could move without a copy.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub bytes: usize,
    /// The bytes of the whole message.
    pub message_bytes: usize,
    pub element_size: usize,
    /// Whether the call reduces.
    pub is_reduction: bool,
}

/// The shortest stretch that any link moves without a copy. Shorter ones share a system call or a packet.
pub const ZERO_COPY_BYTES: usize = 4 << 10;

/// The result of an attempt to move bytes directly between a link and the caller's memory.
pub enum ZeroCopy {
    Moved(usize),
    /// The caller must copy them through the link's staging buffer.
    Staged,
}

impl Default for ZeroCopy {
    fn default() -> Self {
        Self::Moved(0)
    }
}

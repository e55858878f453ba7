//! Hashes that are the same in every process.

/// Folds `value` into a hash. For a given `hash` it is one to one, so a single differing value is always noticed.
#[inline(always)]
pub fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The first 64 bits of a cryptographic hash of `bytes`.
pub fn digest(bytes: impl AsRef<[u8]>) -> u64 {
    u64::from_le_bytes(blake3::hash(bytes.as_ref()).as_bytes().as_chunks().0[0])
}

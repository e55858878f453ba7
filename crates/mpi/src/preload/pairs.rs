//! Converts between MPI's packed pairs of a value and an index, and Tutti's values with locations.

use tutti_core::DataType;
use tutti_reduce::Located;

pub const LOCATED_BYTES: usize = size_of::<Located<u64>>();
const LOCATION: usize = std::mem::offset_of!(Located<u64>, location);
const SIGN: u64 = 1 << 63;

/// The lowest location wins a tie, so locations are ordered as the indices are. Every index fits an `f64`.
fn location_of(index: &[u8], index_type: DataType) -> u64 {
    let index: f64 = match index_type {
        DataType::I32 => i32::from_ne_bytes(std::array::from_fn(|at| index[at])).into(),
        DataType::F32 => f32::from_ne_bytes(std::array::from_fn(|at| index[at])).into(),
        _ => f64::from_ne_bytes(std::array::from_fn(|at| index[at])),
    };
    if index.is_sign_negative() { !index.to_bits() } else { index.to_bits() | SIGN }
}

fn write_index(location: u64, index: &mut [u8], index_type: DataType) {
    let value = f64::from_bits(if location & SIGN == 0 { !location } else { location ^ SIGN });
    match index_type {
        DataType::I32 => index.copy_from_slice(&(value as i32).to_ne_bytes()),
        DataType::F32 => index.copy_from_slice(&(value as f32).to_ne_bytes()),
        _ => index.copy_from_slice(&value.to_ne_bytes()),
    }
}

pub fn to_located(pairs: &[u8], value_type: DataType, index_type: DataType) -> Vec<u8> {
    let convert = |pair: &[u8]| {
        let (value, index) = pair.split_at(value_type.size());
        let mut located = [0; LOCATED_BYTES];
        // To MPI the two zeros are equal, so that the index decides between them.
        let is_zero = matches!(
            (value_type, value),
            (DataType::F32, [0, 0, 0, 0x80]) | (DataType::F64, [0, 0, 0, 0, 0, 0, 0, 0x80])
        );
        if !is_zero {
            located[..value.len()].copy_from_slice(value);
        }
        located[LOCATION..].copy_from_slice(&location_of(index, index_type).to_ne_bytes());
        located
    };
    pairs.chunks_exact(value_type.size() + index_type.size()).flat_map(convert).collect()
}

pub fn from_located(located: &[u8], value_type: DataType, index_type: DataType) -> Vec<u8> {
    let pair_bytes = value_type.size() + index_type.size();
    let mut pairs = vec![0; located.len() / LOCATED_BYTES * pair_bytes];
    for (pair, located) in pairs.chunks_exact_mut(pair_bytes).zip(located.chunks_exact(LOCATED_BYTES)) {
        let (value, index) = pair.split_at_mut(value_type.size());
        value.copy_from_slice(&located[..value.len()]);
        write_index(u64::from_ne_bytes(std::array::from_fn(|at| located[LOCATION + at])), index, index_type);
    }
    pairs
}

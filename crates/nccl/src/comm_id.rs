//! `NCCL_COMM_ID`: the ranks meet at the address that it gives, so each may make its own unique id.

use std::sync::Mutex;

use tutti_core::{Call, Collective, Communicator, DataType, Operation, Settings, random};

use crate::environment;
use crate::result::{Result, lock, misuse};

const VARIABLE: &str = "NCCL_COMM_ID";
/// Such an id is these bytes and then a random serial number.
const MAGIC: [u8; 8] = *b"tutticid";

/// The serial numbers of the ids that this process has made.
static MADE: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Where the ranks meet, if the variable is set.
pub fn address() -> Option<String> {
    environment::variable(VARIABLE)
}

pub fn generate() -> Result<[u8; 128]> {
    let mut id = [0; 128];
    let serial = random()?;
    id[..16].copy_from_slice([MAGIC, serial].as_flattened());
    lock(&MADE).push(u64::from_le_bytes(serial));
    Ok(id)
}

/// The serial number of an id from [`generate`].
pub fn serial(id: &[u8; 128]) -> Option<u64> {
    Some(u64::from_le_bytes(*id.strip_prefix(&MAGIC)?.first_chunk()?))
}

pub fn join(serial: u64, rank: usize, size: usize, settings: &Settings) -> Result<Communicator> {
    let unset = || misuse("the unique id was made under NCCL_COMM_ID, which all ranks must then have");
    let comm = Communicator::join_at(&address().ok_or_else(unset)?, VARIABLE, rank, size, settings)?;
    // Two communicators that start at once would mix their ranks. If the program has distributed its ids, differing
    // serial numbers reveal that.
    let own = [serial, lock(&MADE).contains(&serial).into()];
    let mut all = vec![own; size];
    let call = Call::new(Collective::Allgather, DataType::U64, Operation::Sum, own.len());
    // SAFETY: both buffers have the call's size and outlive it.
    unsafe { comm.run(&call.between(&raw const own, all.as_mut_ptr())) }?;
    let is_handed_round = all.iter().any(|&[_, is_own]| is_own == 0);
    if is_handed_round && all.iter().any(|&[other, _]| other != serial) {
        return Err(misuse(
            "ranks with different unique ids have met at NCCL_COMM_ID, which serves one communicator at a time",
        ));
    }
    Ok(comm)
}

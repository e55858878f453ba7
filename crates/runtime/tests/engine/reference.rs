//! A plain statement of what each collective computes, and a run of one case against it.
//!
//! Values are small integers, whose sums and products f32 holds exactly. So any order of reduction has one right
//! answer, and a narrow float gets it only if it is rounded once.

use std::ops::Range;
use std::sync::Arc;

use tutti_reduce::{F8E4M3, F8E5M2, bf16, f16};
use tutti_runtime::Collective::{self, *};
use tutti_runtime::{Blocks, Call, Communicator, DataType, Drive, Meaning, Operation, Result, SharedBuffer, Work};

const UNTOUCHED: u8 = 0xa5;

#[derive(Clone, Debug)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub operation: Operation,
    pub count: usize,
    pub root: usize,
    /// Each rank draws from this whether it is in place, aligned, asynchronous, and in the library's memory.
    pub seed: u64,
}

pub fn draw(words: [u64; 3]) -> u64 {
    words.iter().fold(1, |hash: u64, word| (hash ^ word ^ hash >> 31).wrapping_mul(0xd6e8_feb8_6659_fd93)) >> 20
}

fn is_float(data_type: DataType) -> bool {
    use DataType::*;
    matches!(data_type, F16 | Bf16 | F32 | F64 | F8E4M3 | F8E5M2)
}

impl Case {
    pub fn is_valid(&self) -> bool {
        !(is_float(self.data_type) && matches!(self.operation, Operation::And | Operation::Or | Operation::Xor))
    }

    fn is_located(&self) -> bool {
        self.collective.reduces() && matches!(self.operation, Operation::MinLoc | Operation::MaxLoc)
    }

    fn size(&self) -> usize {
        if self.is_located() { 16 } else { self.data_type.size() }
    }

    /// The bits of `value / divisor`.
    fn bits(&self, value: i64, divisor: usize) -> u64 {
        let (real, width) = (value as f32 / divisor as f32, 8 * self.data_type.size());
        let unused = 64 - width;
        match self.data_type {
            DataType::F16 => f16::from_f32(real).to_bits().into(),
            DataType::Bf16 => bf16::from_f32(real).to_bits().into(),
            DataType::F32 => real.to_bits().into(),
            DataType::F64 => (value as f64 / divisor as f64).to_bits(),
            DataType::F8E4M3 => F8E4M3::from_f32(real).to_bits().into(),
            DataType::F8E5M2 => F8E5M2::from_f32(real).to_bits().into(),
            DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64 => {
                ((value << unused >> unused) / divisor as i64) as u64
            }
            _ => ((value as u64) << unused >> unused) / divisor as u64,
        }
    }

    fn write(&self, room: &mut [u8], (value, location): (i64, u64), divisor: usize) {
        let size = self.data_type.size();
        room[..size].copy_from_slice(&self.bits(value, divisor).to_le_bytes()[..size]);
        if self.is_located() {
            room[8..].copy_from_slice(&location.to_le_bytes());
        }
    }

    /// Element `at` of the block that `rank` has for `block`, and its location.
    fn value(&self, rank: usize, block: usize, at: usize) -> (i64, u64) {
        let random = draw([self.seed, (rank << 16 | block) as u64, at as u64]);
        let value = match (self.operation, self.data_type) {
            (Operation::Product, _) => 1 + random % 2,
            // The integers that each float holds exactly.
            (_, DataType::F8E4M3 | DataType::F8E5M2) => random % 9,
            (_, DataType::I8) => random % 128,
            _ => random % 256,
        };
        (value as i64, random >> 8 & 15)
    }

    fn scale(rank: usize) -> i64 {
        1 + rank as i64 % 3
    }

    fn reduced(&self, ranks: Range<usize>, block: usize, at: usize) -> (i64, u64) {
        let scale = |rank| if self.operation == Operation::PremulSum { Self::scale(rank) } else { 1 };
        let values = ranks.map(|rank| (rank, self.value(rank, block, at))).map(|(rank, it)| (it.0 * scale(rank), it.1));
        let fold = |a: (i64, u64), b: (i64, u64)| match self.operation {
            Operation::Product => (a.0 * b.0, 0),
            Operation::Min | Operation::MinLoc => a.min(b),
            Operation::Max | Operation::MaxLoc => std::cmp::min_by_key(a, b, |it| (-it.0, it.1)),
            Operation::And => (a.0 & b.0, 0),
            Operation::Or => (a.0 | b.0, 0),
            Operation::Xor => (a.0 ^ b.0, 0),
            _ => (a.0 + b.0, 0),
        };
        values.reduce(fold).unwrap()
    }

    /// The blocks of `rank`'s buffer that has them all. With counts they are uneven, some empty, and have gaps.
    fn blocks(&self, ranks: usize, rank: usize, is_input: bool) -> Vec<Range<usize>> {
        if !self.collective.has_counts() {
            let parts = if self.collective.has_blocks() { ranks } else { 1 };
            return (0..parts).map(|part| part * self.count..(part + 1) * self.count).collect();
        }
        let mut end = 0;
        let block = |peer: usize| {
            let pair = match self.collective {
                Alltoallv if self.seed.is_multiple_of(2) => (rank.min(peer), rank.max(peer)),
                Alltoallv if is_input => (rank, peer),
                Alltoallv => (peer, rank),
                _ => (peer, 0),
            };
            let len = [0, self.count, self.count / 3, self.count + 1]
                [draw([self.seed, pair.0 as u64, pair.1 as u64]) as usize % 4];
            let start = end + peer % 2 * (rank % 3);
            end = start + len;
            start..end
        };
        (0..ranks).map(block).collect()
    }

    pub fn check(&self, comm: &Communicator) {
        self.attempt(comm)
            .unwrap_or_else(|error| panic!("{error}: {self:?} on rank {} of {}", comm.rank(), comm.size()));
    }

    /// Runs the case on this rank. If the call succeeds, every byte of its memory must be what should be there.
    pub fn attempt(&self, comm: &Communicator) -> Result<()> {
        let (rank, ranks, size, kind) = (comm.rank(), comm.size(), self.size(), self.collective.uniform());
        let root = if self.collective.has_root() { self.root % ranks } else { 0 };
        let chance = |which: u64| draw([self.seed, rank as u64, !which]).is_multiple_of(2);
        let [inputs, outputs] = [true, false].map(|is_input| self.blocks(ranks, rank, is_input));
        let (own_input, own_output) = (matches!(kind, Allgather | Gather), matches!(kind, ReduceScatter | Scatter));
        let in_place = chance(0) && inputs == outputs;

        // Both buffers lie in one allocation, in elements from `origin`.
        let output_start = if in_place { 0 } else { inputs.last().unwrap().end + 3 };
        let origin = if chance(1) { 64 } else { 61 };
        let byte = |element: usize| origin + element * size;
        let mut before = vec![UNTOUCHED; byte(output_start + outputs.last().unwrap().end + 3)];
        for (block, range) in inputs.iter().enumerate() {
            let is_used = !(kind == Barrier
                || (matches!(kind, Broadcast | Scatter) && rank != root)
                || (own_input && block != rank));
            for at in (0..range.len()).filter(|_| is_used) {
                self.write(&mut before[byte(range.start + at)..][..size], self.value(rank, block, at), 1);
            }
        }
        let mut expected = before.clone();
        for (block, range) in outputs.iter().enumerate() {
            let contributors = match kind {
                Barrier => continue,
                Reduce | Gather if rank != root => continue,
                ExclusiveScan if rank == 0 => continue,
                _ if own_output && block != rank => continue,
                Scan => 0..rank + 1,
                ExclusiveScan => 0..rank,
                _ => 0..ranks,
            };
            let averages = kind.reduces() && self.operation == Operation::Average;
            for at in 0..range.len() {
                let value = match kind {
                    Broadcast | Scatter => self.value(root, block, at),
                    Allgather | Gather => self.value(block, block, at),
                    Alltoall => self.value(block, rank, at),
                    _ => self.reduced(contributors.clone(), block, at),
                };
                let room = &mut expected[byte(output_start + range.start + at)..][..size];
                self.write(room, value, if averages { contributors.len() } else { 1 });
            }
        }

        let (mut private, shared) = (before.clone(), chance(2).then(|| SharedBuffer::new(before.len()).unwrap()));
        let base = shared.as_ref().map_or(private.as_mut_ptr(), SharedBuffer::as_ptr);
        // SAFETY: either allocation is as long as `before`.
        unsafe { base.copy_from(before.as_ptr(), before.len()) };
        let own = |only_own: bool, blocks: &[Range<usize>]| if only_own { blocks[rank].start } else { 0 };
        let listed = |only_own: bool, blocks: &[Range<usize>]| if only_own { Vec::new() } else { blocks.to_vec() };
        let blocks = Blocks { input: listed(own_input, &inputs), output: listed(own_output, &outputs) };
        let call = Call {
            has_private_counts: false,
            compression: tutti_runtime::WireFormat::Plain,
            residual: std::ptr::null_mut(),
            collective: self.collective,
            data_type: self.data_type,
            meaning: Meaning::NUMBER,
            operation: if kind.reduces() { self.operation } else { Operation::Sum },
            scale: self.bits(Self::scale(rank), 1),
            root,
            count: if self.collective.has_counts() || kind == Barrier { 0 } else { self.count },
            input: base.wrapping_add(byte(own(own_input, &inputs))),
            output: base.wrapping_add(byte(output_start + own(own_output, &outputs))),
            blocks: self.collective.has_counts().then(|| Arc::new(blocks)),
        };
        let algorithm = comm.algorithm(&call)?;
        // SAFETY: the allocation holds both buffers, and outlives the wait.
        let outcome = unsafe {
            if chance(3) && chance(4) {
                comm.start(Work::Collective(call), Drive::Background).and_then(|request| request.wait().map(drop))
            } else {
                comm.run(&call)
            }
        };
        let context = || format!("{self:?} by {algorithm} on rank {rank} of {ranks}, in place: {in_place}");
        outcome?;

        // SAFETY: as above, and the call is over.
        let after = unsafe { std::slice::from_raw_parts(base, before.len()) };
        let is_padding =
            |at: usize| self.is_located() && at >= origin && (self.data_type.size()..8).contains(&((at - origin) % 16));
        if let Some(at) = (0..after.len()).find(|&at| after[at] != expected[at] && !is_padding(at)) {
            panic!("byte {at} of {} is {}, not {}: {}", after.len(), after[at], expected[at], context());
        }
        Ok(())
    }
}

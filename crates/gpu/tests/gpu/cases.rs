//! Runs collectives on the GPU and on the host engine, which has a reference of its own, and compares every byte.

use tutti_gpu::Queued;
use tutti_reduce::{F8E4M3, F8E5M2, bf16, f16};
use tutti_runtime::Collective::{self, *};
use tutti_runtime::{Blocks, Call, DataType, Incoming, Meaning, Operation, Outgoing, Work};

use crate::job::{BUFFER_BYTES, Rank};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub operation: Operation,
    pub count: usize,
    /// Decides the values and the root, and for each rank whether it is in place and aligned.
    pub seed: usize,
    /// Any bits, in place of small integers. Only equal orders of reduction then give equal results.
    pub is_wild: bool,
}

pub fn draw(words: [usize; 3]) -> usize {
    words.iter().fold(1, |hash: usize, word| (hash ^ word ^ hash >> 31).wrapping_mul(0xd6e8_feb8_6659_fd93)) >> 20
}

pub fn collectives() -> impl Iterator<Item = Collective> {
    Collective::ALL.into_iter()
}

/// Every collective with every type and operation that it can take, and counts drawn from `counts`.
pub fn all(counts: &[usize]) -> Vec<Case> {
    let mut cases = Vec::new();
    for (collective, data_type) in collectives().flat_map(|collective| DataType::ALL.map(|it| (collective, it))) {
        let operations = match (collective.reduces(), data_type.is_float()) {
            (false, _) => 1,
            (true, true) => Operation::And as usize,
            (true, false) => Operation::MinLoc as usize,
        };
        for &operation in &Operation::ALL[..operations] {
            let seed = cases.len();
            let count = counts[draw([seed, 0, 0]) % counts.len()];
            cases.push(Case { collective, data_type, operation, count, seed, is_wild: false });
        }
    }
    cases
}

/// About one in `stride` of the cases, and others for another `salt`.
pub fn sample(cases: &[Case], stride: usize, salt: usize) -> Vec<Case> {
    cases.iter().filter(|case| draw([case.seed, salt, 1]).is_multiple_of(stride)).copied().collect()
}

impl Case {
    fn bits(&self, value: usize) -> u64 {
        match self.data_type {
            DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            DataType::F32 => (value as f32).to_bits().into(),
            DataType::F64 => (value as f64).to_bits(),
            DataType::F8E4M3 => F8E4M3::from_f32(value as f32).to_bits().into(),
            DataType::F8E5M2 => F8E5M2::from_f32(value as f32).to_bits().into(),
            _ => value as u64,
        }
    }

    /// A case like it in which the buffers of all `ranks` ranks are aligned.
    pub fn aligned(self, ranks: usize) -> Self {
        let mut like = (self.seed..).map(|seed| Self { seed, ..self });
        like.find(|case| (0..ranks).all(|rank| case.is_aligned(rank))).unwrap()
    }

    fn is_aligned(&self, rank: usize) -> bool {
        !draw([self.seed, rank, 1]).is_multiple_of(4)
    }

    /// Whether two ranks send each other equally much in an alltoallv, as they must if either is in place.
    fn is_symmetric(&self) -> bool {
        draw([self.seed, 2, 2]).is_multiple_of(2)
    }

    /// Blocks of up to `count` elements, some empty, in reverse order and with gaps between them.
    fn blocks(&self, rank: &Rank) -> Blocks {
        let length =
            |key: usize| [self.count, self.count / 2, 0, self.count.min(3), self.count][draw([self.seed, key, 4]) % 5];
        let pair = |from: usize, to: usize| match self.is_symmetric() {
            true => length(from.min(to) * 64 + from.max(to)),
            false => length(from * 64 + to),
        };
        let side = |length: &dyn Fn(usize) -> usize| {
            let start = |peer| (rank.ranks - 1 - peer) * self.count;
            Vec::from_iter((0..rank.ranks).map(|peer| start(peer)..start(peer) + length(peer)))
        };
        match self.collective {
            Alltoallv => Blocks { input: side(&|to| pair(rank.me, to)), output: side(&|from| pair(from, rank.me)) },
            Allgatherv | Gatherv => Blocks { input: Vec::new(), output: side(&length) },
            _ => Blocks { input: side(&length), output: Vec::new() },
        }
    }

    /// Appends this rank's buffers to `memory`, and returns the call with offsets for pointers.
    fn lay_out(&self, rank: &Rank, memory: &mut Vec<u8>) -> Call {
        let (size, collective) = (self.data_type.size(), self.collective);
        let block = self.count * size;
        let blocks = collective.has_counts().then(|| self.blocks(rank));
        let own = blocks.as_ref().map_or(rank.me * self.count, |blocks| blocks.of_input()[rank.me].start) * size;
        let whole = if collective.has_blocks() { block * rank.ranks } else { block };
        let input = memory.len().next_multiple_of(256) + if self.is_aligned(rank.me) { 0 } else { size };
        let is_in_place =
            draw([self.seed, rank.me, 3]).is_multiple_of(2) && (collective != Alltoallv || self.is_symmetric());
        let output = if is_in_place { input } else { (input + whole + 16).next_multiple_of(16) + input % 16 };
        memory.resize(input, 0xa5);

        // Sums of these are exact in every type, however they are grouped and rounded.
        let small: Vec<_> = match (self.operation, size) {
            (Operation::Product, _) => 1..3,
            (_, 1) => 0..2,
            _ => 0..16,
        }
        .map(|value| self.bits(value))
        .collect();
        let is_free = self.is_wild || !collective.reduces() || !self.data_type.is_float();
        for at in 0..whole / size {
            let [low, high] = [at, !at].map(|at| draw([self.seed, rank.me, at]) as u64);
            // Zeros, infinities and NaNs are too rare among wide random numbers.
            let special = [0, 1 << 63, 0x7ff << 52, 0xff << 55, !0][high as usize % 5] >> (64 - 8 * size);
            let bits = match () {
                () if !is_free => small[low as usize % small.len()],
                () if self.is_wild && high % 8 == 0 => special,
                () => low | high << 32,
            };
            memory.extend(&bits.to_le_bytes()[..size]);
        }
        memory.resize(output + whole + 16, 0xa5);
        let input = input + if matches!(collective.uniform(), Allgather | Gather) { own } else { 0 };
        let output = output + if matches!(collective.uniform(), ReduceScatter | Scatter) { own } else { 0 };
        Call {
            has_private_counts: false,
            compression: tutti_runtime::WireFormat::Plain,
            residual: std::ptr::null_mut(),
            collective,
            data_type: self.data_type,
            meaning: Meaning::NUMBER,
            operation: self.operation,
            scale: self.bits(1 + rank.me % 3),
            root: if collective.has_root() { draw([self.seed, 1, 1]) % rank.ranks } else { 0 },
            count: if collective == Barrier || blocks.is_some() { 0 } else { self.count },
            input: std::ptr::without_provenance(input),
            output: std::ptr::without_provenance_mut(output),
            blocks: blocks.map(Into::into),
        }
    }
}

fn based(call: &Call, base: *mut u8) -> Work {
    let [input, output] = [call.input.addr(), call.output.addr()].map(|offset| base.wrapping_add(offset));
    Work::Collective(Call { input, output, ..call.clone() })
}

/// Checks the cases, in groups of `group` calls.
pub fn check(rank: &Rank, cases: &[Case], group: usize) {
    check_with(rank, cases, |work| work.chunks(group).for_each(|work| rank.enqueue(work).unwrap()));
}

/// Checks the cases, which `queue` puts on the rank's stream, as many at a time as fit its buffer.
pub fn check_with(rank: &Rank, mut cases: &[Case], queue: impl Fn(&[Queued])) {
    assert!(!cases.is_empty());
    while !cases.is_empty() {
        let mut room = BUFFER_BYTES;
        let most = |case: &Case| 2 * case.count * case.data_type.size() * rank.ranks + 512;
        let fitting = cases.iter().take_while(|case| room.checked_sub(most(case)).map(|left| room = left).is_some());
        let batch = cases.split_off(..fitting.count().max(1)).unwrap();
        let mut memory = Vec::new();
        let calls: Vec<_> = batch.iter().map(|case| case.lay_out(rank, &mut memory)).collect();
        rank.desk.write(0, &memory);
        for call in &calls {
            let Work::Collective(call) = based(call, memory.as_mut_ptr()) else { unreachable!() };
            // SAFETY: both buffers lie in `memory`.
            unsafe { rank.host.run(&call) }.unwrap();
        }
        queue(&calls.iter().map(|call| based(call, rank.desk.at(0)).into()).collect::<Vec<_>>());
        let found = rank.desk.read(0, memory.len());
        rank.gpu.finish().unwrap();
        if let Some(at) = (found != memory).then(|| (0..).find(|&at| found[at] != memory[at]).unwrap()) {
            let index = calls.iter().rposition(|call| call.input.addr().min(call.output.addr()) <= at).unwrap_or(0);
            let (case, call, algorithm) = (batch[index], &calls[index], rank.gpu.algorithm(&calls[index]).unwrap());
            let (me, ranks) = (rank.me, rank.ranks);
            panic!(
                "rank {me} of {ranks}: byte {at:#x} is {}, not {}: {case:?}, {call:?} by {algorithm}",
                found[at], memory[at]
            );
        }
    }
}

/// A collective on `u32`s, in place at the start of the buffer.
pub fn plain(rank: &Rank, collective: Collective, count: usize) -> Call {
    let (data_type, operation, output) = (DataType::U32, Operation::Sum, rank.desk.at(0));
    Call {
        has_private_counts: false,
        compression: tutti_runtime::WireFormat::Plain,
        residual: std::ptr::null_mut(),
        collective,
        data_type,
        meaning: Meaning::NUMBER,
        operation,
        scale: 0,
        root: 0,
        count,
        input: output,
        output,
        blocks: None,
    }
}

pub fn queued(call: Call) -> Queued {
    Work::Collective(call).into()
}

pub fn send(rank: &Rank, offset: usize, count: usize, to: usize) -> Queued {
    Work::Send(Outgoing {
        data: rank.desk.at(offset),
        count,
        data_type: DataType::U8,
        meaning: Meaning::NUMBER,
        to,
        tag: 0,
    })
    .into()
}

pub fn receive(rank: &Rank, offset: usize, count: usize, from: usize) -> Queued {
    let (data, data_type) = (rank.desk.at(offset), DataType::U8);
    Work::Receive(Incoming {
        data,
        count,
        data_type,
        meaning: Meaning::NUMBER,
        from: Some(from),
        tag: None,
        exact: true,
    })
    .into()
}

/// Has every rank send messages of these lengths to every rank, itself too, in one group.
pub fn check_messages(rank: &Rank, lengths: &[usize]) {
    let text = |from, to, which, len| (0..len).map(move |at| draw([from * 64 + to, which, at]) as u8);
    let (mut memory, mut expected, mut work) = (Vec::new(), Vec::new(), Vec::new());
    for (which, &len) in lengths.iter().enumerate() {
        for peer in 0..rank.ranks {
            work.extend([receive(rank, memory.len() + len, len, peer), send(rank, memory.len(), len, peer)]);
            memory.extend(text(rank.me, peer, which, len).chain(std::iter::repeat_n(0, len)));
            expected.extend(text(rank.me, peer, which, len).chain(text(peer, rank.me, which, len)));
        }
    }
    rank.desk.write(0, &memory);
    rank.run(&work).unwrap();
    assert!(rank.desk.read(0, memory.len()) == expected, "rank {} got other messages", rank.me);
}

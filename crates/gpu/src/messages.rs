//! Turns a group's sends and receives into programs. Each peer and direction is an op queue, so all progress together.

use std::collections::BTreeMap;

use tutti_plan::Rank;
use tutti_plan::gpu::{Model, Protocol, Route, Slicing};
use tutti_runtime::{DataType, Error, ErrorKind, Result, Work};

use crate::layout::{Call, FINGERPRINT_SHIFT, Link, MAX_OP_QUEUES, Place};
use crate::links::{End, Side};
use crate::program::{Operand, ProgramBuilder, Step};

/// A message's fingerprint is its type and count, so that a receiver can say what came.
const COUNT_BITS: u32 = 40;

fn fingerprint(data_type: DataType, count: usize) -> u64 {
    ((data_type as u64) << COUNT_BITS | count as u64) << FINGERPRINT_SHIFT
}

/// The count and type in a message's header, such as `1024 f32`.
pub fn describe(header: u64) -> String {
    let code = header >> FINGERPRINT_SHIFT >> COUNT_BITS;
    let count = (header >> FINGERPRINT_SHIFT) % (1 << COUNT_BITS);
    DataType::ALL.get(code as usize).map_or("something else".into(), |data_type| format!("{count} {data_type}"))
}

/// Describes a transfer of `count` elements between two ranks, without its buffers. `is_direct` says that they reach
/// each other's memory.
pub fn describe_to_kernel(model: &Model, data_type: DataType, count: usize, is_direct: bool) -> Call {
    let bytes = count * data_type.size();
    let (protocol, _) = model.message(bytes, is_direct);
    let spread = Route::of_message(is_direct).spread(model.config, protocol, bytes);
    let call = Call {
        total: count as u64,
        length: count as u64,
        fingerprint: fingerprint(data_type, count),
        ..Call::new(data_type, None, protocol)
    };
    call.sliced(Slicing::of_message(model.config, spread, count, data_type.size()))
}

/// A send or a receive, checked.
#[derive(Clone, Copy)]
pub struct Message {
    pub peer: Rank,
    pub side: Side,
    pub data: *const u8,
    pub count: usize,
    pub data_type: DataType,
}

impl Message {
    /// Checks a send or receive. Returns `None` for a collective.
    pub fn of(work: &Work) -> Result<Option<Self>> {
        let (peer, tag, side, data, count, data_type) = match *work {
            Work::Collective(_) => return Ok(None),
            Work::Send(it) => (Some(it.to), it.tag, Side::Sending, it.data, it.count, it.data_type),
            Work::Receive(it) => {
                (it.from, it.tag.unwrap_or(0), Side::Receiving, it.data.cast_const(), it.count, it.data_type)
            }
        };
        let cause = match peer {
            None => "a receive into GPU memory must name its source".into(),
            Some(_) if tag != 0 => format!("tag is {tag}, but messages in GPU memory have no tags"),
            Some(_) if count >> COUNT_BITS != 0 => format!("count is {count}, but may be at most 2^{COUNT_BITS} - 1"),
            Some(peer) => return Ok(Some(Self { peer: peer as Rank, side, data, count, data_type })),
        };
        Err(Error::new(ErrorKind::InvalidArgument, cause))
    }

    pub fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    fn end(&self) -> End {
        End::of_messages(self.peer, self.side)
    }
}

/// Pairs each send of `rank` to itself with its receive.
pub fn pair_own(messages: &[Message], rank: Rank) -> Result<Vec<(Message, Message)>> {
    let own = |side| messages.iter().copied().filter(move |it| (it.peer, it.side) == (rank, side));
    let refuse = |cause: String| Err(Error::new(ErrorKind::InvalidArgument, format!("rank {rank} {cause}")));
    let [sends, receives] = [Side::Sending, Side::Receiving].map(|side| own(side).count());
    if sends != receives {
        return refuse(format!(
            "has {sends} sends to itself and {receives} receives from itself, which one group must pair"
        ));
    }
    let pairs: Vec<_> = own(Side::Sending).zip(own(Side::Receiving)).collect();
    let signature = |it: &Message| fingerprint(it.data_type, it.count);
    match pairs.iter().find(|(sent, received)| signature(sent) != signature(received)) {
        Some((sent, received)) => refuse(format!(
            "sends itself {}, but receives {}",
            describe(signature(sent)),
            describe(signature(received))
        )),
        None => Ok(pairs),
    }
}

/// What a rank needs in order to turn its messages into programs.
pub struct Sender<'a> {
    pub rank: Rank,
    pub model: Model<'a>,
    /// Whether this rank and that one reach each other's memory.
    pub is_direct: &'a dyn Fn(Rank) -> bool,
}

impl Sender<'_> {
    /// The move, with the caller's buffer as its one operand.
    pub fn step(&self, message: &Message) -> Step {
        let address = message.data.expose_provenance();
        let call = Call {
            input: address,
            output: address,
            first_channel: message.end().first_channel(self.rank, self.model.config),
            ..describe_to_kernel(&self.model, message.data_type, message.count, (self.is_direct)(message.peer))
        };
        let buffer = |place| vec![Operand { place, index: 0, kind: 0, may_lend: true }];
        let step = Step { call: Some(call), block: Some(0), ..Step::default() };
        match message.side {
            Side::Sending => Step { sources: buffer(Place::Input), ..step },
            Side::Receiving => Step { destinations: buffer(Place::Output), ..step },
        }
    }

    /// One program, unless there are more op queues than a block can run. Then the peers are taken in order of their
    /// distance, so that a send and its receive fall in the same batch on both ranks.
    pub fn builders(
        &self,
        messages: &[Message],
        own: &[(Message, Message)],
        mut open: impl FnMut(End) -> Result<Link>,
    ) -> Result<Vec<ProgramBuilder>> {
        let ranks = self.model.config.layout.ranks();
        let mut op_queues: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for message in messages.iter().filter(|message| message.peer != self.rank) {
            op_queues.entry((message.end().distance(self.rank, ranks), message.side)).or_default().push(message);
        }
        let reach = if op_queues.len() < MAX_OP_QUEUES { u32::MAX } else { MAX_OP_QUEUES as u32 / 2 };
        let mut batches: BTreeMap<u32, ProgramBuilder> = BTreeMap::new();
        for ((distance, side), messages) in op_queues {
            let builder = batches.entry(distance / reach).or_default();
            let mut op_queue = Vec::new();
            for message in messages {
                let mut step = self.step(message);
                // A short message is left in the link, so that its sender need not wait for the receive.
                let is_long = |call: Call| call.protocol == Protocol::Simple as u8 && message.bytes() > 16 << 10;
                let lends = side == Side::Sending && step.call.is_some_and(is_long);
                let link = builder.link(open(message.end())?, 0, lends);
                if side == Side::Sending { &mut step.destinations } else { &mut step.sources }.push(link);
                let settling = step.settling();
                op_queue.extend([step].into_iter().chain(settling));
            }
            builder.op_queues.push(op_queue);
        }
        let copy = |(sent, received): &(Message, Message)| {
            let mut step = Step { sources: self.step(sent).sources, ..self.step(received) };
            step.call.iter_mut().for_each(|call| call.input = sent.data.expose_provenance());
            step
        };
        if !own.is_empty() {
            batches.entry(0).or_default().op_queues.push(own.iter().map(copy).collect());
        }
        Ok(batches.into_values().collect())
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use tutti_plan::gpu::{GpuConfig, GpuLocation, PeerAccess};

    use super::*;

    #[test]
    fn a_send_and_its_receive_fall_in_the_same_batch_of_a_wide_group() {
        const RANKS: u32 = 700;
        let location =
            |host| GpuLocation { host, process: host.into(), gpu: u128::from(host).to_le_bytes(), multiprocessors: 9 };
        let locations: Vec<_> = (0..RANKS).map(location).collect();
        let peer_access = PeerAccess { is_full: true, has_direct: false, has_long_stores: true };
        let config = GpuConfig::new(&locations, peer_access, Default::default()).unwrap();
        let model = Model::new(&config, 1);
        // A message's count says who sends it to whom.
        let batches = |rank: Rank| {
            let message = |peer, side, from, to| {
                let count = (from * RANKS + to) as usize;
                Message { peer, side, data: std::ptr::null(), count, data_type: DataType::U8 }
            };
            let both = |peer| [message(peer, Side::Sending, rank, peer), message(peer, Side::Receiving, peer, rank)];
            let messages: Vec<_> = (0..RANKS).flat_map(both).collect();
            let own = pair_own(&messages, rank).unwrap();
            Sender { rank, model, is_direct: &|peer| peer == rank }
                .builders(&messages, &own, |_| Ok(Link::zeroed()))
                .unwrap()
        };
        let batch_of = |rank, from: Rank, to: Rank| {
            let is_it = |step: &Step| step.call.unwrap().total == u64::from(from * RANKS + to);
            batches(rank).iter().position(|builder| builder.steps().any(is_it)).unwrap()
        };
        assert_eq!(batches(5).iter().map(|builder| builder.op_queues.len()).collect::<Vec<_>>(), [511, 512, 376]);
        for (from, to) in [(0, 255), (0, 256), (699, 0), (400, 399), (600, 412)] {
            assert_eq!(batch_of(from, from, to), batch_of(to, from, to));
        }
    }
}

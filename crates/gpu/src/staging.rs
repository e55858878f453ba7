//! The proxy's data path: it moves signals and proxied slots between this rank's kernel and those of other ranks.
//!
//! On each iteration the proxy calls [`HostStaging::adopt`] and then [`HostStaging::pump`].

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use tutti_plan::Rank;
use tutti_runtime::{Communicator, DataType, Incoming, Meaning, Outgoing, Request, Result, Work};

use crate::layout::{SLOTS, Signals, is_stamped, payload_bytes};
use crate::links::{Links, PREFIX, Route, Side, StagedLink};
use crate::unpoisoned;

/// One channel of one link.
struct Pipe {
    link: StagedLink,
    channel: usize,
    /// The arrivals, or the credits, that the kernel has been told of.
    told: u64,
    /// The sends or receives in flight, for the slices from position `told` on.
    under_way: VecDeque<Request>,
}

#[derive(Default)]
pub struct HostStaging {
    pipes: Vec<Pipe>,
    /// The first pipe of each link, by id.
    firsts: HashMap<u32, usize>,
}

fn slot(position: u64) -> usize {
    position as usize % SLOTS
}

impl HostStaging {
    /// Starts to serve the links that have been opened since the last call.
    pub fn adopt(&mut self, links: &Links) {
        for link in std::mem::take(&mut *unpoisoned(links.fresh.lock())) {
            self.firsts.insert(link.id, self.pipes.len());
            self.pipes.extend((0..link.signal_sets).map(|channel| Pipe {
                link,
                channel,
                told: 0,
                under_way: VecDeque::new(),
            }));
        }
    }

    /// Makes progress on every pipe. Returns whether anything moved.
    pub fn pump(&mut self, links: &Links, communicator: &Communicator) -> Result<bool> {
        let mut moved = false;
        for pipe in &mut self.pipes {
            let before = (pipe.told, pipe.under_way.len());
            let at = pipe.link.signals + pipe.channel;
            let inbox = &links.proxy_signals.inbox[at];
            let outbox = &links.proxy_signals.outbox[at];
            match pipe.link.route {
                Route::Proxied { slots, stride, depth } => {
                    pipe.carry(slots + pipe.channel * depth * stride, stride, depth, inbox, outbox, communicator)?;
                }
                Route::Gated { local_peer, signals } => {
                    links.near.local_peers[local_peer]
                        .outbox
                        .iter()
                        .for_each(|theirs| pipe.copy(&theirs[signals], inbox, outbox));
                }
            }
            moved |= before != (pipe.told, pipe.under_way.len());
        }
        Ok(moved)
    }

    /// The arrivals or credits that a gated kernel would find on a link.
    pub fn progress(&self, id: u32) -> u64 {
        self.firsts.get(&id).map_or(0, |&first| self.pipes[first].told)
    }

    /// The rank at the other end of a link that it serves.
    pub fn peer(&self, id: u32) -> Option<Rank> {
        self.firsts.get(&id).map(|&first| self.pipes[first].link.end.peer)
    }

    /// The ranks that have yet to take slices from this one's host memory.
    pub fn laggards(&self) -> impl Iterator<Item = usize> {
        let sending =
            self.pipes.iter().filter(|pipe| pipe.link.end.side == Side::Sending && !pipe.under_way.is_empty());
        sending.map(|pipe| pipe.link.end.peer as usize)
    }

    /// Whether a slice that a kernel has written is still in this rank's host memory.
    pub fn has_unsent(&self, links: &Links) -> bool {
        let is_proxied = |pipe: &&Pipe| matches!(pipe.link.route, Route::Proxied { .. });
        self.pipes.iter().filter(is_proxied).filter(|pipe| pipe.link.end.side == Side::Sending).any(|pipe| {
            let outbox = &links.proxy_signals.outbox[pipe.link.signals + pipe.channel];
            is_stamped(outbox.headers[slot(pipe.told)].load(Acquire), pipe.told)
        })
    }

    /// Whether every local peer that is still there has copied all the headers in this rank's outbox.
    pub fn is_heard(&self, links: &Links) -> bool {
        self.pipes.iter().filter(|pipe| pipe.link.end.side == Side::Sending).all(|pipe| {
            let Route::Gated { local_peer, signals } = pipe.link.route else { return true };
            let theirs = links.near.local_peers[local_peer]
                .outbox
                .as_ref()
                .map_or(0, |outbox| outbox[signals].proxied.load(Relaxed));
            let next = |position| links.proxy_signals.outbox[pipe.link.signals].headers[slot(position)].load(Relaxed);
            theirs.checked_sub(1).is_none_or(|copied| !is_stamped(next(copied), copied))
        })
    }
}

impl Pipe {
    /// Passes on what the other end of a gated link has put in its outbox.
    fn copy(&mut self, theirs: &Signals, inbox: &Signals, outbox: &Signals) {
        let read = |word: &AtomicU64| {
            let value = word.load(Relaxed);
            fence(Acquire);
            value
        };
        if self.link.end.side == Side::Sending {
            // The outbox of a rank that has gone reads as zeros.
            let credit = read(&theirs.credit);
            if credit > self.told {
                self.told = credit;
                inbox.credit.store(credit, Release);
            }
            return;
        }
        while let header = read(&theirs.headers[slot(self.told)])
            && is_stamped(header, self.told)
        {
            inbox.headers[slot(self.told)].store(header, Release);
            self.told += 1;
            outbox.proxied.store(self.told + 1, Release);
        }
    }

    /// Sends the slices that the kernel has written, or receives those that it has room for.
    fn carry(
        &mut self,
        slots: usize,
        stride: usize,
        depth: usize,
        inbox: &Signals,
        outbox: &Signals,
        host: &Communicator,
    ) -> Result<()> {
        let end = self.link.end;
        let peer = end.peer as usize;
        let tag = end.tag(self.channel);
        let data_type = DataType::U8;
        let data = |position| std::ptr::with_exposed_provenance_mut::<u8>(slots + position as usize % depth * stride);
        while let next = self.told + self.under_way.len() as u64
            && self.under_way.len() < depth
        {
            let work = if end.side == Side::Sending {
                let header = outbox.headers[slot(next)].load(Acquire);
                if !is_stamped(header, next) {
                    break;
                }
                // SAFETY: the prefix is aligned, and only this thread uses it.
                unsafe { data(next).cast::<u64>().write(header) };
                let count = (PREFIX + payload_bytes(header)).min(stride);
                Work::Send(Outgoing { data: data(next), count, data_type, meaning: Meaning::NUMBER, to: peer, tag })
            } else if next < outbox.wanted.load(Relaxed).min(outbox.credit.load(Acquire) + depth as u64) {
                let from = Some(peer);
                let tag = Some(tag);
                Work::Receive(Incoming {
                    data: data(next),
                    count: stride,
                    data_type,
                    meaning: Meaning::NUMBER,
                    from,
                    tag,
                    exact: false,
                })
            } else {
                break;
            };
            // SAFETY: the kernel leaves the slot alone until it is told. The proxy keeps the memory until the request
            // is done or the communicator has failed.
            self.under_way.push_back(unsafe { host.start_for_proxy(work) }?);
        }
        while self.under_way.front().and_then(Request::test).transpose()?.is_some() {
            self.under_way.pop_front();
            match end.side {
                Side::Sending => inbox.credit.store(self.told + 1, Release),
                Side::Receiving => {
                    // SAFETY: the prefix is aligned, and has just been received.
                    let header = unsafe { data(self.told).cast::<u64>().read() };
                    inbox.headers[slot(self.told)].store(header, Release);
                }
            }
            self.told += 1;
        }
        Ok(())
    }
}

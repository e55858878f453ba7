//! Start-up: from a shared id to a roster whose members' memory is all mapped.

mod cpus;
mod id;
mod meeting;

use std::collections::HashSet;
use std::time::Instant;

pub use id::UniqueId;
use meeting::Meeting;
use serde::{Deserialize, Serialize};
use tutti_plan::Rank;
use tutti_settings::{Level, Settings};

use crate::error::{Error, ErrorKind, Result};
use crate::process::{self, random};
use crate::roster::{Member, Roster};

/// The most ranks on one host.
pub const MAX_RANKS: usize = 4096;

/// Where to find a rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Address {
    hub: u64,
    board: u32,
    id: u32,
}

/// What a rank brings to the meeting.
#[derive(Serialize, Deserialize)]
struct Card {
    address: Address,
    cpus: Vec<u16>,
    quota: Option<u32>,
    nonce: u64,
}

/// What every rank takes away.
#[derive(Serialize, Deserialize)]
struct Table {
    addresses: Vec<Address>,
    cpus: u32,
    tag: u64,
}

fn tabulate(cards: Vec<Card>) -> Table {
    let cpus = cards.iter().flat_map(|card| &card.cpus).collect::<HashSet<_>>().len() as u32;
    let cpus = cards.iter().filter_map(|card| card.quota).fold(cpus, u32::min);
    Table { addresses: cards.iter().map(|card| card.address).collect(), cpus, tag: cards[0].nonce }
}

/// What must be equal on all ranks, because it decides the layout of shared memory or the choice of algorithm.
fn terms(size: u32, settings: &Settings) -> Vec<(String, String)> {
    let host = settings.host_id.as_ref().map_or("none".into(), |id| format!("{id:?}"));
    let terms = [
        ("version of Tutti", env!("CARGO_PKG_VERSION").into()),
        ("world size", size.to_string()),
        ("`algorithm` setting", settings.algorithm.to_string()),
        ("`copy` setting", format!("{:?}", settings.copy).to_lowercase()),
        ("`host_id` setting, as a job runs on one host", host),
    ];
    terms.map(|(name, value)| (name.into(), value)).into()
}

/// Meets the other ranks. Returns the roster, and how many CPUs the ranks have between them.
pub fn join(id: &UniqueId, rank: Rank, size: u32, settings: &Settings) -> Result<(Roster, u32)> {
    let meeting = Meeting::attend(id, rank, size, terms(size, settings), settings.timeout)?;
    let named = |error: Error| Error::new(error.kind(), format!("rank {rank}: {error}"));

    let roster = open(settings).map_err(named);
    let card = roster.as_ref().map_err(Error::clone).and_then(|roster| {
        let address = Address { hub: roster.hub.id, board: roster.own().board, id: roster.own().id };
        Ok(Card { address, cpus: cpus::allowed(), quota: cpus::quota(), nonce: u64::from_ne_bytes(random()?) })
    });
    let table = meeting.agree(card, tabulate)?;
    let mut roster = roster?;

    let deadline = Instant::now() + settings.timeout;
    let members = (0..).zip(&table.addresses).map(|(peer, address)| match roster.hub.process(address.hub, deadline) {
        Ok(process) => Ok(Member { process, board: address.board, id: address.id }),
        Err(error) => Err(Error::blaming(peer, error.kind(), format!("rank {rank} cannot reach rank {peer}: {error}"))),
    });
    let obstacle = members.collect::<Result<Vec<_>>>().map(|members| {
        roster.seat(rank, members, table.tag);
        single_copy_obstacle(&roster, settings)
    });
    // This exchange also keeps every rank here until all have mapped its memory.
    let obstacle: Option<String> = meeting.agree(obstacle, |all| all.into_iter().flatten().next())?;
    roster.single_copy = obstacle.is_none();
    let single_copy = obstacle.map_or("on".into(), |obstacle| format!("off, since {obstacle}"));
    settings.log(Level::Info, format_args!("rank {rank} of {size} uses shared memory; single copy is {single_copy}"));
    Ok((roster, table.cpus))
}

fn open(settings: &Settings) -> Result<Roster> {
    if !settings.transports.shm {
        return Err(Error::new(ErrorKind::Setting, "`transports` must allow shm, the only transport in this version"));
    }
    Roster::new(process::hub()?)
}

/// Why this rank cannot read the others through the kernel, if it cannot.
fn single_copy_obstacle(roster: &Roster, settings: &Settings) -> Option<String> {
    let rank = roster.rank;
    if !settings.single_copy {
        return Some(format!("rank {rank} has `single_copy` off"));
    }
    let (peer, error) = roster.ranked().find_map(|(peer, member)| Some((peer, member.process.probe().err()?)))?;
    Some(format!("rank {rank} cannot read rank {peer} with process_vm_readv: {error}"))
}

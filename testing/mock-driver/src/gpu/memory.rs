//! A warp's loads and stores: to shared memory, to the kernel's argument, or through the block's cache.

use super::Fault;
use super::cache::{Cache, LINE, Store};
use super::registers::{Mask, Registers, lanes_of};
use crate::ptx::{ARGUMENT_WINDOW, Access, Lanes, Order, Register, SHARED_WINDOW, Source, WARP};

#[derive(Default)]
pub struct Memory {
    pub shared: Vec<u8>,
    pub argument: Vec<u8>,
    pub cache: Cache,
    /// A relaxed load has found something new.
    pub has_news: bool,
}

/// The threads of one access whose addresses are in one line.
struct Group {
    threads: Mask,
    first: u64,
    last: u64,
}

/// Takes the lowest of the `left` threads, and those after it that use the same line.
#[inline(always)]
fn next_group(addresses: &Lanes, bytes: usize, left: &mut Mask) -> Result<Group, Fault> {
    let first = addresses[left.trailing_zeros() as usize];
    let mut group = Group { threads: 0, first, last: first };
    for lane in lanes_of(*left).take_while(|&lane| (addresses[lane] ^ first) < LINE as u64) {
        let address = addresses[lane];
        if address & (bytes as u64 - 1) != 0 {
            return Err(Fault::new(Fault::MISALIGNED_ADDRESS, format!("{address:#x} is no multiple of {bytes}")));
        }
        group.threads |= 1 << lane;
        group.first = group.first.min(address);
        group.last = group.last.max(address + bytes as u64 - 1);
    }
    *left &= !group.threads;
    Ok(group)
}

#[inline(always)]
fn read_element(bytes: &[u8], size: usize) -> u64 {
    fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
        *bytes.first_chunk().expect("the access was checked")
    }
    match size {
        1 => bytes[0].into(),
        2 => u16::from_le_bytes(first(bytes)).into(),
        4 => u32::from_le_bytes(first(bytes)).into(),
        _ => u64::from_le_bytes(first(bytes)),
    }
}

/// The bytes that one thread stores.
#[inline(always)]
fn gather(values: &[Source], size: usize, registers: &Registers, lane: usize) -> [u8; 40] {
    let mut bytes = [0; 40];
    for (index, &value) in values.iter().enumerate() {
        bytes[index * size..][..8].copy_from_slice(&registers.get(value, lane).to_le_bytes());
    }
    bytes
}

impl Memory {
    /// The block's own memory that holds the group's addresses, and the address of its start; nothing for global
    /// memory.
    #[inline(always)]
    fn window(&mut self, group: &Group, is_store: bool) -> Result<Option<(&mut [u8], u64)>, Fault> {
        let start = group.first >> 32 << 32;
        let window = match start {
            SHARED_WINDOW => &mut self.shared,
            ARGUMENT_WINDOW if !is_store => &mut self.argument,
            _ => return Ok(None),
        };
        if group.last - start >= window.len() as u64 {
            return Err(Fault::new(Fault::ILLEGAL_ADDRESS, "past the end of shared memory or of the argument"));
        }
        Ok(Some((window, start)))
    }

    /// Says whether it was a relaxed load of global memory, by which a warp polls.
    pub fn load(
        &mut self,
        access: Access,
        base: Source,
        destinations: &[Register],
        registers: &mut Registers,
        active: Mask,
    ) -> Result<bool, Fault> {
        let size = access.element.bytes();
        let is_uniform = registers.uniform(base).is_some();
        let addresses = registers.all(base).map(|base| base.wrapping_add(access.offset));
        let mut left = if is_uniform { 1 } else { active };
        while left != 0 {
            let group = next_group(&addresses, size * destinations.len(), &mut left)?;
            let line;
            let (bytes, start): (&[u8], _) = match self.window(&group, false)? {
                Some((window, start)) => (window, start),
                None => {
                    let home = self.cache.locate(group.first, group.last)?;
                    line = self.cache.load(home, access.order);
                    self.has_news |= access.order != Order::Weak && self.cache.is_news(home, &line);
                    (&line, group.first - group.first % LINE as u64)
                }
            };
            for (index, &destination) in destinations.iter().enumerate() {
                let value = |lane: usize| {
                    access
                        .element
                        .extend(read_element(&bytes[(addresses[lane] - start) as usize + index * size..], size))
                };
                if is_uniform {
                    registers.set_uniform(destination, value(0), active);
                } else {
                    let lanes = registers.spread(destination);
                    lanes_of(group.threads).for_each(|lane| lanes[lane] = value(lane));
                }
            }
        }
        if access.order == Order::Acquire {
            self.cache.acquire();
        }
        Ok(access.order != Order::Weak)
    }

    /// `sources` are the address and the elements.
    pub fn store(
        &mut self,
        access: Access,
        sources: &[Source],
        registers: &Registers,
        mut left: Mask,
        instruction: usize,
    ) -> Result<(), Fault> {
        let size = access.element.bytes();
        let values = &sources[1..];
        let length = size * values.len();
        let addresses = registers.all(sources[0]).map(|base| base.wrapping_add(access.offset));
        while left != 0 {
            let group = next_group(&addresses, length, &mut left)?;
            let threads = lanes_of(group.threads).map(|lane| (addresses[lane], gather(values, size, registers, lane)));
            if let Some((window, start)) = self.window(&group, true)? {
                for (address, bytes) in threads {
                    window[(address - start) as usize..][..length].copy_from_slice(&bytes[..length]);
                }
            } else {
                let mut store = Store::new(self.cache.locate(group.first, group.last)?);
                threads.for_each(|(address, bytes)| store.put(address, &bytes[..length]));
                self.cache.store(store, access.order, instruction);
            }
        }
        Ok(())
    }

    pub fn atomic_add(&mut self, address: u64, amount: u32) -> Result<u32, Fault> {
        let group = next_group(&[address; WARP], 4, &mut 1)?;
        let Some((window, start)) = self.window(&group, true)? else { return self.cache.atomic_add(address, amount) };
        let word = &mut window[(address - start) as usize..][..4];
        let old = read_element(word, 4) as u32;
        word.copy_from_slice(&old.wrapping_add(amount).to_le_bytes());
        Ok(old)
    }
}

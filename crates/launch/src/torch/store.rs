//! A client of PyTorch's TCPStore. A request is an opcode and its fields; integers are in the host's byte order, and
//! a string is its length, in eight bytes, and then its bytes.

use std::io::{Read, Write};

use crate::MAX_TICKET;
use crate::channel::Channel;
use crate::error::{Error, Result};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const DELETE: u8 = 8;

/// The server ignores a client that does not open with this.
const MAGIC: u32 = 0x3C85_F7CE;

pub struct Store(Channel);

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl Store {
    pub fn open(channel: Channel) -> Result<Self> {
        let mut store = Self(channel);
        store.send(VALIDATE, &[&MAGIC.to_ne_bytes()])?;
        Ok(store)
    }

    pub fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.send(SET, &[&string(key.as_bytes()), &string(value)])
    }

    /// Reads a ticket that is known to be there.
    pub fn get(&mut self, key: &str) -> Result<Vec<u8>> {
        self.send(GET, &[&string(key.as_bytes())])?;
        let length = u64::from_ne_bytes(self.receive()?);
        if !(1..=MAX_TICKET as u64).contains(&length) {
            return Err(Error::new(format!("{key} holds {length} bytes, but a ticket has 1 to {MAX_TICKET}")));
        }
        let mut value = vec![0; length as usize];
        self.0.read_exact(&mut value)?;
        Ok(value)
    }

    /// Adds to a counter, which starts at zero, and returns the sum.
    pub fn add(&mut self, key: &str, amount: i64) -> Result<i64> {
        self.send(ADD, &[&string(key.as_bytes()), &amount.to_ne_bytes()])?;
        self.receive().map(i64::from_ne_bytes)
    }

    pub fn wait(&mut self, key: &str) -> Result<()> {
        self.send(WAIT, &[&1u64.to_ne_bytes(), &string(key.as_bytes())])?;
        match self.receive()? {
            [0] => Ok(()),
            [other] => Err(Error::new(format!("the wait for {key} ended with status {other}; is this a TCPStore?"))),
        }
    }

    pub fn delete(&mut self, key: &str) -> Result<()> {
        self.send(DELETE, &[&string(key.as_bytes())])?;
        self.receive::<8>().map(drop)
    }

    fn send(&mut self, opcode: u8, fields: &[&[u8]]) -> Result<()> {
        Ok(self.0.write_all(&[vec![opcode], fields.concat()].concat())?)
    }

    fn receive<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

//! Carries one rail of a stream on over a new connection, after the old one was reset. A NAT does that to idle ones.
//!
//! Each end first says how many bytes it had sent on the rail. Nothing is sent again, so if fewer have come, the link is
//! lost for good.

use std::io;
use std::mem::MaybeUninit;

use crate::connect::connection::Connection;

/// What one rail has to read before the data on its new connection.
#[derive(Default)]
pub struct Resumption {
    /// How many connections of the rail have been lost.
    pub generation: u32,
    /// What had come on those, and has not been read.
    unread: Vec<u8>,
    /// As much of the other end's count as has come, until all has.
    count: Option<Vec<u8>>,
}

impl Resumption {
    /// Keeps what is still to be read from a connection that has been reset. So many bytes of the rail have been read.
    pub fn salvage(&mut self, lost: &mut Connection, read: u64) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); 4096];
        loop {
            match self.read_past_count(lost, read + self.unread.len() as u64, &mut room) {
                // SAFETY: the connection has written that many bytes.
                Ok(bytes @ 1..) => self.unread.extend(unsafe { room[..bytes].assume_init_ref() }),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(error),
                _ => break,
            }
        }
        self.generation += 1;
        self.count = Some(Vec::new());
        Ok(())
    }

    /// As [`Connection::read`], when so many bytes of the rail have been read.
    pub fn read(&mut self, connection: &mut Connection, read: u64, room: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        if self.unread.is_empty() {
            return self.read_past_count(connection, read, room);
        }
        let bytes = room.len().min(self.unread.len());
        room[..bytes].write_copy_of_slice(&self.unread[..bytes]);
        self.unread.drain(..bytes);
        Ok(bytes)
    }

    fn read_past_count(
        &mut self,
        connection: &mut Connection,
        came: u64,
        room: &mut [MaybeUninit<u8>],
    ) -> io::Result<usize> {
        while let Some(count) = &mut self.count {
            match count.first_chunk().copied().map(u64::from_le_bytes) {
                Some(sent) if sent == came => self.count = None,
                Some(_) => {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "the connection broke with data on its way",
                    ));
                }
                None => {
                    let mut byte = [MaybeUninit::new(0)];
                    if connection.read(&mut byte)? == 0 {
                        return Ok(0);
                    }
                    // SAFETY: it was initialised from the start.
                    count.push(unsafe { byte[0].assume_init() });
                }
            }
        }
        connection.read(room)
    }
}

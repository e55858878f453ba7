//! PMI-1 on the wire. A request and its reply are each one line of `key=value` fields, in any order.

use std::io::{Read, Write};

use crate::MAX_TICKET;
use crate::channel::Channel;
use crate::error::{Error, Result};

/// The size of the line buffers in MPICH and Slurm.
const MAX_LINE: usize = 1024;

pub struct Client(pub Channel);

struct Reply(String);

impl Reply {
    fn field(&self, key: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    fn need(&self, key: &str) -> Result<&str> {
        self.field(key).ok_or_else(|| Error::new(format!("the launcher's reply has no `{key}`")))
    }

    /// Hydra reports failure in `rc`, and Slurm's name service in `info`.
    fn is_success(&self) -> bool {
        self.field("rc").is_none_or(|code| code == "0") && self.field("info").is_none_or(|info| info == "ok")
    }
}

impl Client {
    pub fn init(&mut self) -> Result<()> {
        self.demand("init", " pmi_version=1 pmi_subversion=1", "response_to_init").map(drop)
    }

    /// Says who is calling on `PMI_PORT`, and learns the rank and the size.
    pub fn introduce(&mut self, id: u32) -> Result<(u32, u32)> {
        self.demand("initack", &format!(" pmiid={id}"), "initack")?;
        let (size, rank) = (self.setting("size")?, self.setting("rank")?);
        self.setting("debug")?;
        if rank >= size {
            return Err(Error::new(format!("the launcher says that this is rank {rank} of {size}")));
        }
        Ok((rank, size))
    }

    pub fn job_name(&mut self) -> Result<String> {
        self.demand("get_my_kvsname", "", "my_kvsname")?.need("kvsname").map(str::to_owned)
    }

    pub fn publish(&mut self, name: &str, ticket: &[u8]) -> Result<()> {
        let fields = format!(" service={name} port={}", hex::encode(ticket));
        self.demand("publish_name", &fields, "publish_result").map(drop)
    }

    pub fn look_up(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let reply = self.ask("lookup_name", &format!(" service={name}"), "lookup_result")?;
        if !reply.is_success() {
            return Ok(None);
        }
        let ticket = hex::decode(reply.need("port")?).ok().filter(|ticket| (1..=MAX_TICKET).contains(&ticket.len()));
        ticket.map(Some).ok_or_else(|| Error::new(format!("what is published as {name} is not a ticket")))
    }

    pub fn finalize(&mut self) -> Result<()> {
        self.demand("finalize", "", "finalize_ack").map(drop)
    }

    fn setting(&mut self, key: &str) -> Result<u32> {
        let number = self.receive("set")?.need(key)?.parse();
        number.map_err(|_| Error::new(format!("the launcher's `{key}` is not a number")))
    }

    fn demand(&mut self, command: &str, fields: &str, expected: &str) -> Result<Reply> {
        let reply = self.ask(command, fields, expected)?;
        if !reply.is_success() {
            let reason = ["msg", "info", "rc"].iter().find_map(|key| reply.field(key)).unwrap_or_default();
            return Err(Error::new(format!("the launcher refused `{command}` with {reason:?}")));
        }
        Ok(reply)
    }

    fn ask(&mut self, command: &str, fields: &str, expected: &str) -> Result<Reply> {
        let sent = self.0.write_all(format!("cmd={command}{fields}\n").as_bytes()).map_err(Error::from);
        sent.and_then(|()| self.receive(expected)).map_err(|error| error.within(format_args!("`{command}` failed")))
    }

    /// Errors quote no more of a reply than its command, since it may hold the ticket.
    fn receive(&mut self, expected: &str) -> Result<Reply> {
        let reply = Reply(read_line(&mut self.0)?);
        match reply.need("cmd")? {
            command if command == expected => Ok(reply),
            command => Err(Error::new(format!("the launcher answered {command:?} in place of `{expected}`"))),
        }
    }
}

/// Reads a byte at a time, so as to take nothing that is meant for an MPI.
pub fn read_line(source: &mut impl Read) -> Result<String> {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while line.len() < MAX_LINE {
        source.read_exact(&mut byte)?;
        if byte == *b"\n" {
            return Ok(String::from_utf8_lossy(&line).into_owned());
        }
        line.extend(byte);
    }
    Err(Error::new(format!("a line is longer than PMI's {MAX_LINE} bytes")))
}

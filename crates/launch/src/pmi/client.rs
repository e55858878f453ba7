//! PMI-1 on the wire. A request and its reply are each one line of `key=value` fields, in any order.

use std::io::{Read, Write};

use crate::MAX_TICKET;
use crate::channel::Channel;
use crate::error::{Error, Result};

/// The size of the line buffers in MPICH and Slurm.
const MAX_LINE: usize = 1024;

pub struct Client(pub Channel);

pub struct Line(String);

/// What a launcher's name service says of a name.
#[derive(Debug, PartialEq, Eq)]
pub enum Lookup {
    Found(Vec<u8>),
    Absent,
    /// There is no such service.
    Unsupported,
}

impl Line {
    pub fn field(&self, key: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    fn need(&self, key: &str) -> Result<&str> {
        self.field(key).ok_or_else(|| Error::new(format!("the launcher's reply has no `{key}`")))
    }

    /// Hydra reports failure in `rc`, and Slurm's name service in `info`.
    fn is_success(&self) -> bool {
        self.field("rc").is_none_or(|code| code == "0") && self.field("info").is_none_or(|info| info == "ok")
    }

    /// Flux says this of all requests about names.
    fn is_unsupported(&self) -> bool {
        !self.is_success() && self.0.contains("not implemented")
    }

    fn accepted(self, command: &str) -> Result<Self> {
        if !self.is_success() {
            let reason = ["msg", "info", "rc"].iter().find_map(|key| self.field(key)).unwrap_or_default();
            return Err(Error::new(format!("the launcher refused `{command}` with {reason:?}")));
        }
        Ok(self)
    }

    fn ticket(&self, key: &str, name: &str) -> Result<Vec<u8>> {
        let ticket = hex::decode(self.need(key)?).ok().filter(|ticket| (1..=MAX_TICKET).contains(&ticket.len()));
        ticket.ok_or_else(|| Error::new(format!("what is published as {name} is not a ticket")))
    }
}

impl Client {
    pub fn init(&mut self) -> Result<()> {
        self.demand("init", " pmi_version=1 pmi_subversion=1", "response_to_init").map(drop)
    }

    /// Says who is calling on `PMI_PORT`, and learns the rank and the size.
    pub fn introduce(&mut self, id: u32) -> Result<(u32, u32)> {
        self.demand("initack", &format!(" pmiid={id}"), "initack")?;
        let size = self.setting("size")?;
        let rank = self.setting("rank")?;
        self.setting("debug")?;
        if rank >= size {
            return Err(Error::new(format!("the launcher says that this is rank {rank} of {size}")));
        }
        Ok((rank, size))
    }

    pub fn job_name(&mut self) -> Result<String> {
        self.demand("get_my_kvsname", "", "my_kvsname")?.need("kvsname").map(str::to_owned)
    }

    /// Returns false if the launcher has no name service.
    pub fn publish(&mut self, name: &str, ticket: &[u8]) -> Result<bool> {
        let fields = format!(" service={name} port={}", hex::encode(ticket));
        let reply = self.ask("publish_name", &fields, "publish_result")?;
        if reply.is_unsupported() { Ok(false) } else { reply.accepted("publish_name").map(|_| true) }
    }

    pub fn look_up(&mut self, name: &str) -> Result<Lookup> {
        let reply = self.ask("lookup_name", &format!(" service={name}"), "lookup_result")?;
        if reply.is_success() {
            return reply.ticket("port", name).map(Lookup::Found);
        }
        Ok(if reply.is_unsupported() { Lookup::Unsupported } else { Lookup::Absent })
    }

    /// Carries rank 0's `ticket` as a key of the job's store. Every rank must call this, and waits for all the others.
    pub fn exchange_at_barrier(&mut self, job: &str, ticket: Option<Vec<u8>>) -> Result<Vec<u8>> {
        let key = format!(" kvsname={job} key=tutti-ticket");
        if let Some(ticket) = &ticket {
            self.demand("put", &format!("{key} value={}", hex::encode(ticket)), "put_result")?;
        }
        let is_late = |error: Error| error.within("not all ranks have reached the launcher's barrier");
        self.demand("barrier_in", "", "barrier_out").map_err(is_late)?;
        ticket.map_or_else(|| self.demand("get", &key, "get_result")?.ticket("value", "tutti-ticket"), Ok)
    }

    pub fn finalize(&mut self) -> Result<()> {
        self.demand("finalize", "", "finalize_ack").map(drop)
    }

    fn setting(&mut self, key: &str) -> Result<u32> {
        let number = self.receive("set")?.need(key)?.parse();
        number.map_err(|_| Error::new(format!("the launcher's `{key}` is not a number")))
    }

    fn demand(&mut self, command: &str, fields: &str, expected: &str) -> Result<Line> {
        self.ask(command, fields, expected)?.accepted(command)
    }

    fn ask(&mut self, command: &str, fields: &str, expected: &str) -> Result<Line> {
        let sent = self.0.write_all(format!("cmd={command}{fields}\n").as_bytes()).map_err(Error::from);
        sent.and_then(|()| self.receive(expected)).map_err(|error| error.within(format_args!("`{command}` failed")))
    }

    /// Errors quote no more of a reply than its command, since it may hold the ticket.
    fn receive(&mut self, expected: &str) -> Result<Line> {
        let reply = read_line(&mut self.0)?;
        match reply.need("cmd")? {
            command if command == expected => Ok(reply),
            command => Err(Error::new(format!("the launcher answered {command:?} in place of `{expected}`"))),
        }
    }
}

/// Reads a byte at a time, so as to take nothing that is meant for an MPI.
pub fn read_line(source: &mut impl Read) -> Result<Line> {
    let mut line = Vec::new();
    let mut byte = [0];
    while line.len() < MAX_LINE {
        source.read_exact(&mut byte)?;
        if byte == *b"\n" {
            return Ok(Line(String::from_utf8_lossy(&line).into_owned()));
        }
        line.extend(byte);
    }
    Err(Error::new(format!("a line is longer than PMI's {MAX_LINE} bytes")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::damaged;

    fn hearing<T>(replies: impl AsRef<[u8]>, call: impl FnOnce(&mut Client) -> T) -> T {
        let (channel, _server) = Channel::replaying(replies.as_ref());
        call(&mut Client(channel))
    }

    fn look_up(replies: impl AsRef<[u8]>) -> Result<Lookup> {
        hearing(replies, |client| client.look_up("name"))
    }

    #[test]
    fn a_name_is_absent_in_either_dialect() {
        assert_eq!(look_up("cmd=lookup_result rc=1 msg=service_not_found\n"), Ok(Lookup::Absent));
        assert_eq!(look_up("cmd=lookup_result info=fail\n"), Ok(Lookup::Absent));
        assert_eq!(look_up("cmd=lookup_result rc=-1 msg=command not implemented\n"), Ok(Lookup::Unsupported));
    }

    #[test]
    fn a_bad_reply_is_described_without_quoting_the_ticket() {
        let cases = [
            ("cmd=lookup_result port=abcd".into(), "closed the connection"),
            ("cmd=barrier_out port=abcd\n".into(), "\"barrier_out\" in place of `lookup_result`"),
            ("cmd=lookup_result sport=abcd\n".into(), "no `port`"),
            ("cmd=lookup_result port=abcde\n".into(), "not a ticket"),
            (format!("cmd=lookup_result port={}\n", "abcd".repeat(65)), "not a ticket"),
            ("abcd".repeat(1000), "longer than"),
        ];
        for (reply, cause) in cases {
            let error = look_up(reply).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("abcd"), "{error}");
        }
    }

    #[test]
    fn a_refusal_gives_the_launchers_reason() {
        let error = hearing("cmd=publish_result rc=1 msg=key_already_present\n", |client| client.publish("name", &[1]));
        assert!(error.unwrap_err().to_string().contains("refused `publish_name` with \"key_already_present\""));
    }

    proptest! {
        #![proptest_config(crate::fuzz::config())]

        #[test]
        fn fields_are_found_in_any_order(
            ticket in prop::collection::vec(any::<u8>(), 1..=MAX_TICKET),
            fields in Just(vec!["cmd=lookup_result", "rc=0", "info=ok", "portal=x", "", "port=@"]).prop_shuffle(),
        ) {
            let reply = fields.join(" ").replace('@', &hex::encode(&ticket)) + "\n";
            prop_assert_eq!(look_up(reply), Ok(Lookup::Found(ticket)));
        }

        #[test]
        fn a_damaged_look_up_gives_a_bounded_ticket_or_an_error(
            reply in damaged(format!("cmd=lookup_result rc=0 port={}\n", "5a".repeat(MAX_TICKET))),
        ) {
            match look_up(reply) {
                Ok(Lookup::Found(ticket)) => prop_assert!((1..=MAX_TICKET).contains(&ticket.len())),
                Ok(_) => {}
                Err(error) => prop_assert!(!error.is_timeout()),
            }
        }

        #[test]
        fn a_damaged_introduction_gives_a_valid_place_or_an_error(
            replies in damaged("cmd=initack\ncmd=set size=12\ncmd=set rank=11\ncmd=set debug=0\n"),
        ) {
            match hearing(replies, |client| client.introduce(0)) {
                Ok((rank, size)) => prop_assert!(rank < size),
                Err(error) => prop_assert!(!error.is_timeout()),
            }
        }
    }
}

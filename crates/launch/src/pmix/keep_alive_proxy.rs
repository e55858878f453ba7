//! Keeps the connection to `mpirun`'s daemon open after libpmix has closed it.
//!
//! The daemon answers `PMIx_Finalize` first and notes it afterwards, on one thread, while another watches the socket.
//! If that one sees the socket close in between, it takes the rank for dead and leaves it out of the count for every
//! later fence, so `MPI_Init` hangs. No reply tells when closing is safe, and libpmix shuts its socket down, which a
//! duplicate would not survive. So libpmix is sent to a port of this process, from which its bytes are passed on.

use std::ffi::CString;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::{env, fs, io, mem};

use crate::deadline;
use crate::error::{Error, Result};

/// The variables that name a server of release 4 or later. Each stands for a dialect, the newest first.
const VARIABLES: [&str; 2] = ["PMIX_SERVER_URI41", "PMIX_SERVER_URI4"];

/// Listens until it is dropped. The connections that it has made last until the process exits.
pub struct KeepAliveProxy {
    listener: Arc<TcpListener>,
    uri: CString,
}

impl KeepAliveProxy {
    /// Returns `None` if the environment names no server in a known form.
    pub fn new() -> Result<Option<Self>> {
        let found = VARIABLES.iter().find_map(|variable| Some((variable, env::var(variable).ok()?)));
        let Some((variable, uri)) = found else { return Ok(None) };
        let Some((name, server)) = parse(&uri) else { return Ok(None) };
        Self::to(server, &format!("{variable};{name}")).map(Some)
    }

    fn to(server: SocketAddr, prefix: &str) -> Result<Self> {
        let failed = |error| Error::new(format!("cannot listen on loopback for libpmix: {error}"));
        let listener = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failed)?);
        let address = listener.local_addr().map_err(failed)?;
        let uri = CString::new(format!("{prefix};tcp4://{address}")).expect("a variable has no zero byte");
        let keep_alive_proxy = Self { listener: listener.clone(), uri };
        deadline::spawn(move || {
            while let Ok((client, from)) = listener.accept() {
                if is_own(from, address) {
                    // A failure closes the client's socket, which `PMIx_Init` reports.
                    _ = deadline::spawn(move || _ = relay(client, server));
                }
            }
        })?;
        Ok(keep_alive_proxy)
    }

    /// What to give libpmix as its server.
    pub fn uri(&self) -> CString {
        self.uri.clone()
    }
}

impl Drop for KeepAliveProxy {
    fn drop(&mut self) {
        // SAFETY: the descriptor is open. Shutting a listener down wakes the thread that waits in `accept`.
        unsafe { libc::shutdown(self.listener.as_raw_fd(), libc::SHUT_RDWR) };
    }
}

/// Splits `prterun-a-7@0.0;tcp4://127.0.0.1:4000` into the server's name and address.
fn parse(uri: &str) -> Option<(&str, SocketAddr)> {
    let (name, address) = uri.split_once(';')?;
    let address = address.strip_prefix("tcp4://").or_else(|| address.strip_prefix("tcp6://"))?;
    Some((name, address.parse().ok()?))
}

/// Whether this process holds the socket that leads from `from` to `to`. Nobody else may speak through its connection.
fn is_own(from: SocketAddr, to: SocketAddr) -> bool {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .any(|socket| end(socket, libc::getsockname) == Some(from) && end(socket, libc::getpeername) == Some(to))
}

/// One end of `socket`, if it is an IPv4 socket.
fn end(
    socket: RawFd,
    ask: unsafe extern "C" fn(RawFd, *mut libc::sockaddr, *mut libc::socklen_t) -> libc::c_int,
) -> Option<SocketAddr> {
    // SAFETY: zeros are a valid address.
    let mut address: libc::sockaddr_in = unsafe { mem::zeroed() };
    let mut length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the call writes at most `length` bytes, and changes nothing about the descriptor, whatever it is.
    let known = unsafe { ask(socket, (&raw mut address).cast(), &mut length) } == 0;
    (known && address.sin_family == libc::AF_INET as libc::sa_family_t)
        .then(|| (address.sin_addr.s_addr.to_ne_bytes(), u16::from_be(address.sin_port)).into())
}

fn relay(client: TcpStream, server: SocketAddr) -> io::Result<()> {
    // The server attends to nobody else between a connection and its first message, so it is not called earlier.
    let server = TcpStream::connect(server)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let client = Arc::new(client);
    let server = Arc::new(server);
    let answers = server.clone();
    let asker = client.clone();
    deadline::spawn(move || {
        _ = io::copy(&mut &*answers, &mut &*asker);
        _ = asker.shutdown(Shutdown::Both);
    })
    .map_err(io::Error::other)?;
    _ = io::copy(&mut &*client, &mut &*server);
    // This ends the other thread, and sends nothing.
    _ = server.shutdown(Shutdown::Read);
    mem::forget(server);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read, Write};
    use std::time::Duration;

    use super::*;

    /// The two ends of a connection through a keep-alive proxy, which has stopped listening.
    fn tethered() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let keep_alive_proxy = KeepAliveProxy::to(listener.local_addr().unwrap(), "daemon.0").unwrap();
        let client = TcpStream::connect(parse(keep_alive_proxy.uri().to_str().unwrap()).unwrap().1).unwrap();
        (client, listener.accept().unwrap().0)
    }

    #[test]
    fn the_server_does_not_see_the_client_leave() {
        let (mut client, mut server) = tethered();
        let mut word = [0; 3];
        client.write_all(b"bye").and_then(|()| server.read_exact(&mut word)).unwrap();
        assert_eq!(&word, b"bye");
        server.write_all(b"ack").and_then(|()| client.read_exact(&mut word)).unwrap();
        assert_eq!(&word, b"ack");
        client.shutdown(Shutdown::Both).unwrap();
        server.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        assert_eq!(server.read(&mut word).unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    #[test]
    fn the_client_sees_the_server_leave() {
        let (mut client, _) = tethered();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn only_a_socket_that_this_process_holds_is_its_own() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let to = listener.local_addr().unwrap();
        let client = TcpStream::connect(to).unwrap();
        let from = client.local_addr().unwrap();
        assert!(is_own(from, to));
        drop(client);
        assert!(!is_own(from, to));
    }

    #[test]
    fn only_tcp_addresses_are_understood() {
        assert_eq!(parse("a@0.1;tcp6://[::1]:9"), Some(("a@0.1", "[::1]:9".parse().unwrap())));
        for uri in ["", "a.0", "a.0;tcp4://", "a.0;tcp4://127.0.0.1", "a:0:/tmp/socket"] {
            assert_eq!(parse(uri), None);
        }
    }
}

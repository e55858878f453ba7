//! The sockets on which a rank listens for the other ranks of its job.

use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex};

use socket2::Socket;
use tutti_sys::error::{Context, Result};

use super::address::Address;
use super::connection_manager::{ConnectionManager, Endpoint};
use super::detector_queue::DetectorQueue;
use super::handshake::Credentials;
use super::handshake_poller::Token;
use super::rail::{self, Rail};

/// A listener on each rail for each endpoint.
pub struct Listeners {
    pub connection_manager: Arc<ConnectionManager>,
    pub credentials: Credentials,
    pub rails: Vec<Rail>,
    pub endpoints: Vec<Arc<Endpoint>>,
    pub(crate) sockets: Vec<(Token, Arc<Socket>)>,
    /// By endpoint, then rail.
    pub addresses: Vec<Address>,
}

impl Listeners {
    pub fn open(
        connection_manager: Arc<ConnectionManager>,
        credentials: Credentials,
        rails: Vec<Rail>,
        endpoints: usize,
    ) -> Result<Self> {
        let detector_queue = Arc::new(DetectorQueue::new()?);
        let endpoint =
            |_| Arc::new(Endpoint { communicators: Mutex::default(), failure_detector: detector_queue.clone() });
        let endpoints = (0..endpoints).map(endpoint).collect();
        let mut this =
            Self { connection_manager, credentials, rails, endpoints, sockets: Vec::new(), addresses: Vec::new() };
        for (endpoint, rail) in
            this.endpoints.iter().flat_map(|endpoint| this.rails.iter().map(move |rail| (endpoint, rail)))
        {
            let (socket, address) = rail::listen(SocketAddr::new(rail.ip, 0)).to(&format!("listen on {}", rail.ip))?;
            let socket = Arc::new(socket);
            this.sockets.push((
                this.connection_manager.listen(socket.clone(), credentials.key, endpoint).to("watch a socket")?,
                socket,
            ));
            this.addresses.push(address.into());
        }
        Ok(this)
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        for (token, socket) in &self.sockets {
            self.connection_manager.cancel(*token);
            // A forked child may have a copy.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

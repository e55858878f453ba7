//! The thread that passes the start-up's messages between the ranks of one host and the tree.
//!
//! It runs in the process of whichever of those ranks first reaches the root.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use socket2::Socket;
use tutti_control::meeting::{Door, Event, FAN_OUT, Machine, Message, Relay};
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::error::{Error, Result};
use tutti_sys::thread::spawn;
use tutti_transport::connect::connection::Connection;
use tutti_transport::connect::handshake::Credentials;
use tutti_transport::connect::rail::{self, Rail};

use super::tree::{Driver, Route};

/// All that a rank has when it becomes its host's relay.
pub struct Election {
    pub rank: Rank,
    pub size: u32,
    pub credentials: Credentials,
    /// The Unix socket at which the host's other ranks look for their relay, and its name.
    pub listener: Socket,
    pub name: String,
    /// The connection to the root, and where that is.
    pub uplink: Connection,
    pub root_door: Door,
}

impl Election {
    /// Starts the thread, and returns the rank's own connection to it. A rank that lacks the descriptors for that keeps
    /// its connection to the root, so that all hear why it fails.
    pub fn start(self, settings: &Settings) -> Result<(Connection, Option<JoinHandle<()>>)> {
        let Self { rank, size, credentials, listener, name, uplink, root_door } = self;
        let (Ok(mut driver), Ok([own, served])) = (Driver::new(credentials), Connection::pair()) else {
            return Ok((uplink, None));
        };
        let is_tcp = root_door.is_tcp;
        let door = match Route::of(&uplink) {
            // The root keeps so many relays itself.
            _ if size as usize <= FAN_OUT => None,
            Some(route) => open_door(&mut driver, route, settings),
            None => Some(Door { is_tcp, address: name }),
        };
        driver.root_door = Some(root_door);
        driver.listen(Arc::new(listener))?;
        driver.accept(served);
        let uplink = driver.add(uplink);
        let timeout = settings.start_limit();
        let mut relay = Relay::new(rank, uplink, is_tcp, door, timeout, Duration::ZERO);
        let thread = spawn("tutti-relay", move || {
            let mut wake = None;
            while !relay.has_ended() {
                wake = driver.step(&mut relay, wake).unwrap_or_else(|error| {
                    let fault = Error::blaming(rank, error.kind(), format!("rank {rank}: {error}")).report();
                    // No connection has this name, so the relay takes it for a fault below it.
                    relay.handle(Event::Received(0, Message::Failed(fault)), driver.now());
                    relay.tick(driver.now())
                });
            }
            driver.finish(&mut relay, timeout);
        })?;
        Ok((own, Some(thread)))
    }
}

/// Listens for other relays: on the first rail if the settings name any, or else at the address that reached the root.
/// A relay that cannot do so merely gets no children.
fn open_door(driver: &mut Driver, route: Route, settings: &Settings) -> Option<Door> {
    let rails = Rail::named(&settings.interfaces, route.own.is_ipv6()).ok()?;
    let ip = Some(rails.first().map_or(route.own, |rail| rail.ip)).filter(|ip| !ip.is_loopback())?;
    let (listener, address) = rail::listen(SocketAddr::new(ip, 0)).ok()?;
    driver.listen(Arc::new(listener)).ok()?;
    Some(Door { is_tcp: true, address: address.to_string() })
}

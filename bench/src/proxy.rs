//! A proxy on loopback that stands in for a network's delay. It runs on threads, because tokio's
//! timers round up to a whole millisecond.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use url::Url;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_IN_FLIGHT: usize = 256;

pub struct Proxy {
    pub url: Url,
    /// Dropping it closes the listener. Connections end with their clients.
    _accepting: JoinSet<io::Result<()>>,
}

impl Proxy {
    /// The whole delay falls on requests, so that a round trip pays for one sleep's overshoot.
    pub async fn start(server: &Url, delay: Duration) -> Result<Self> {
        let addresses = server.socket_addrs(|| Some(3306))?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (mut url, local) = (server.clone(), listener.local_addr()?);
        url.set_ip_host(local.ip())
            .and_then(|()| url.set_port(Some(local.port())))
            .map_err(|()| anyhow!("the server's URL has no host"))?;

        let mut accepting = JoinSet::new();
        accepting.spawn(async move {
            loop {
                let client = listener.accept().await?.0.into_std()?;
                let addresses = addresses.clone();
                // The client learns of an error from its closed connection.
                thread::spawn(move || relay(&client, &addresses, delay));
            }
        });
        Ok(Self { url, _accepting: accepting })
    }
}

fn relay(mut client: &TcpStream, addresses: &[SocketAddr], delay: Duration) -> io::Result<()> {
    let mut server = &TcpStream::connect(addresses)?;
    client.set_nonblocking(false)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    // Reading goes on during a sleep, so the delay does not limit the bandwidth.
    let (read, held) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let Ok(length @ 1..) = client.read(&mut chunk) {
                if read.send((Instant::now() + delay, chunk[..length].to_vec())).is_err() {
                    break;
                }
            }
        });
        scope.spawn(move || {
            let released = release(held, server);
            server.shutdown(Shutdown::Both).and(released)
        });
        let answered = io::copy(&mut server, &mut client);
        client.shutdown(Shutdown::Both).and(answered.map(drop))
    })
}

fn release(held: mpsc::Receiver<(Instant, Vec<u8>)>, mut server: &TcpStream) -> io::Result<()> {
    // By default Linux lets a sleep run 50 µs over.
    #[cfg(target_os = "linux")]
    rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1))?;
    for (due, chunk) in held {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        server.write_all(&chunk)?;
    }
    Ok(())
}

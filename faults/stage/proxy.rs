//! One instance's network: a loopback proxy that sends each new connection to the writer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

#[derive(Debug, Default)]
pub(crate) struct Weather {
    /// Added to everything in each direction.
    pub(crate) delay: Duration,
    /// Hangs up in place of the answer to every other commit.
    pub(crate) loses_commit_replies: bool,
    /// What new connections belong to.
    cohort: Cohort,
}

/// Connections that share a fate.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cohort {
    silent: CancellationToken,
    cut: CancellationToken,
}

impl Cohort {
    pub(crate) fn cut(&self) {
        self.cut.cancel();
    }
}

impl Weather {
    /// Makes the open connections silent, with their sockets open, and also new ones if `all`.
    pub(crate) fn silence(&mut self, all: bool) -> Cohort {
        let cohort = if all { self.cohort.clone() } else { std::mem::take(&mut self.cohort) };
        cohort.silent.cancel();
        cohort
    }

    pub(crate) fn cut_all(&mut self) {
        std::mem::take(&mut self.cohort).cut();
    }
}

/// Returns the port that it listens on.
pub(super) async fn serve(
    writer: watch::Receiver<u16>,
    weather: Arc<Mutex<Weather>>,
) -> io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let Cohort { silent, cut } = weather.lock().cohort.clone();
            let relay = relay(client, *writer.borrow(), silent, weather.clone());
            tokio::spawn(cut.run_until_cancelled_owned(relay));
        }
    });
    Ok(port)
}

async fn relay(
    mut client: TcpStream,
    port: u16,
    silent: CancellationToken,
    weather: Arc<Mutex<Weather>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut lose_reply = false;
    loop {
        let (bytes, to, is_reply) = tokio::select! {
            biased;
            () = silent.cancelled() => std::future::pending().await,
            read = client.read(&mut request) => (&request[..read?], &mut server, false),
            read = server.read(&mut reply) => (&reply[..read?], &mut client, true),
        };
        if bytes.is_empty() || (is_reply && lose_reply) {
            return Ok(());
        }
        let (delay, loses) = {
            let weather = weather.lock();
            (weather.delay, weather.loses_commit_replies)
        };
        lose_reply = loses && !is_reply && is_commit(bytes) && fastrand::bool();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        to.write_all(bytes).await?;
    }
}

fn is_commit(request: &[u8]) -> bool {
    request.split(|byte| !byte.is_ascii_uppercase()).any(|word| word == b"COMMIT")
}

//! Having lapin read through a [`Repaired`] stream.
//!
//! lapin takes the type of its stream from its runtime's reactor, so that needs a reactor of our own.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::{DummyIO, RuntimeParts};
use async_rs::{Runtime, Tokio};
use futures_util::{AsyncRead, AsyncWrite, Stream, TryFutureExt};
use lapin::tcp::AMQPUriTcpExt;
use lapin::uri::AMQPUri;
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};

use super::returns::Returns;
use super::stream::Repaired;

pub(crate) async fn dial(
    uri: AMQPUri,
    properties: ConnectionProperties,
    returns: Arc<Returns>,
) -> lapin::Result<Connection> {
    let runtime = Runtime::new(RuntimeParts::new(Tokio::current(), Repairing(Tokio::current())));
    let plain = Runtime::tokio_current();
    let connect = async move |uri: AMQPUri, _| {
        let limit = uri.query.connection_timeout().unwrap_or(Duration::MAX);
        let stream = tokio::time::timeout(limit, uri.connect_async(&plain)).await;
        // TLS is inside, so the repair sees frames and lapin sees a plain stream.
        let stream = Repaired::new(stream.map_err(io::Error::from)??);
        Ok(AsyncTcpStream::Plain(stream.returning_to(returns.clone())))
    };
    Connection::connector(uri, runtime, connect, properties).await
}

#[derive(Clone, Debug)]
struct Repairing(Tokio);

impl Reactor for Repairing {
    type TcpStream = Repaired<AsyncTcpStream<<Tokio as Reactor>::TcpStream>>;
    type Sleep = <Tokio as Reactor>::Sleep;

    /// lapin never calls it, and Tokio's has a bound that cannot be named here.
    fn register<H>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<DummyIO, _>(io::ErrorKind::Unsupported.into())
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        self.0.tcp_connect_addr(address).map_ok(AsyncTcpStream::Plain).map_ok(Repaired::new)
    }
}

//! Opening and closing connections to the broker.

use std::sync::Arc;
use std::time::Duration;

use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::dial::dial;
use super::returns::Returns;
use crate::Error;
use crate::rabbitmq::Topology;

/// lapin waits for ever, and a blocked or vanished broker sends nothing.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// The broker's own 60 s would leave a vanished host unnoticed for two minutes.
const HEARTBEAT_SECONDS: u16 = 15;

/// Not `Debug`, because the address holds a password.
pub(crate) struct Broker {
    uri: AMQPUri,
    pub(crate) topology: Topology,
    /// The broker tells the second to declare a quorum queue that it is there while it is starting.
    declaring: Mutex<()>,
}

impl Broker {
    pub(crate) fn new(url: &str, topology: Topology) -> Result<Self, Error> {
        topology.check()?;
        // The parser's error may quote the password.
        let mut uri: AMQPUri = url.parse().map_err(|_| {
            Error::InvalidInput(
                "the broker's URL must be like amqp://user:password@host:5672/%2f".into(),
            )
        })?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        Ok(Self { uri, topology, declaring: Mutex::default() })
    }

    /// Connects and declares the topology. `name` is what the broker's tools show.
    pub(crate) async fn connect(&self, name: &str) -> Result<Connection, String> {
        self.connect_with(name, Arc::default()).await
    }

    /// As [`connect`](Self::connect), for a publisher, which needs the broker's returns.
    pub(crate) async fn connect_with(
        &self,
        name: &str,
        returns: Arc<Returns>,
    ) -> Result<Connection, String> {
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let connect = dial(self.uri.clone(), properties, returns);
        let connection = ask("cannot connect to the broker", connect).await?;
        self.declare(&connection).await.map(|()| connection)
    }

    pub(crate) async fn declare(&self, connection: &Connection) -> Result<(), String> {
        let declare = async {
            let channel = connection.create_channel().await?;
            let _turn = self.declaring.lock().await;
            self.topology.declare(&channel).await
        };
        ask("cannot declare the topology", declare).await
    }
}

/// Gives a call a deadline. Its error begins with `failure`.
pub(crate) async fn ask<T>(
    failure: &str,
    call: impl Future<Output = lapin::Result<T>>,
) -> Result<T, String> {
    match timeout(PATIENCE, call).await {
        Ok(result) => result.map_err(|error| format!("{failure}: {error}")),
        Err(_) => Err(format!("{failure}: no answer in {PATIENCE:?}")),
    }
}

pub(crate) async fn close(connection: &Connection) {
    let _ = timeout(Duration::from_secs(2), connection.close(200, "shut down".into())).await;
}

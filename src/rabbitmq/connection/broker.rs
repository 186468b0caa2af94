//! Opening and closing connections to the broker.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lapin::types::{FieldTable, ShortString};
use lapin::uri::{AMQPScheme, AMQPUri};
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
        check_scheme(&uri, cfg!(feature = "rabbitmq-tls"))?;
        // Other clients take a bare slash for the default virtual host, and lapin for one with no name.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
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

    /// Removes bindings that route nothing, and makes them again. RabbitMQ 4.2 leaves such a one when its
    /// exchange is deleted while it is declared, and then takes each further declaration for a repeat.
    pub(crate) async fn bind_anew(
        &self,
        connection: &Connection,
        bindings: BTreeSet<[&str; 3]>,
    ) -> Result<(), String> {
        let bind = async {
            let channel = connection.create_channel().await?;
            let _turn = self.declaring.lock().await;
            for binding in bindings {
                let [queue, exchange, key] = binding.map(ShortString::truncated);
                let (options, arguments) = Default::default();
                channel
                    .queue_unbind(
                        queue.clone(),
                        exchange.clone(),
                        key.clone(),
                        FieldTable::default(),
                    )
                    .await?;
                channel.queue_bind(queue, exchange, key, options, arguments).await?;
            }
            Ok(())
        };
        ask("cannot renew a binding", bind).await
    }
}

fn check_scheme(uri: &AMQPUri, has_tls: bool) -> Result<(), Error> {
    if uri.scheme == AMQPScheme::AMQPS && !has_tls {
        return Err(Error::invalid(
            "an amqps:// URL needs the feature `rabbitmq-tls` of reliable-mq",
        ));
    }
    Ok(())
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

/// Returns whether the broker confirmed that the connection is closed.
pub(crate) async fn close(connection: &Connection) -> bool {
    let closed = timeout(Duration::from_secs(2), connection.close(200, "shut down".into())).await;
    matches!(closed, Ok(Ok(())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_without_its_feature_is_refused_with_the_cure() {
        let [plain, secure] =
            ["amqp://localhost", "amqps://localhost"].map(|url| url.parse().unwrap());
        assert!(check_scheme(&plain, false).is_ok() && check_scheme(&secure, true).is_ok());
        assert!(check_scheme(&secure, false).unwrap_err().to_string().contains("`rabbitmq-tls`"));
        let broker = Broker::new("amqps://localhost", Topology::new());
        assert_eq!(broker.is_ok(), cfg!(feature = "rabbitmq-tls"));
    }
}

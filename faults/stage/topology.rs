//! Damage to the broker's exchanges and queues.

use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ExchangeKind};

use super::{Service, wait_for};

impl Service {
    async fn channel(&self) -> anyhow::Result<Channel> {
        let url = std::fs::read_to_string(self.directory.join("url"))?;
        Ok(Connection::connect(url.trim(), Default::default()).await?.create_channel().await?)
    }

    /// Its bindings go with it. Nothing but the instances puts them back.
    pub(crate) async fn delete_exchange(&self) -> anyhow::Result<()> {
        Ok(self.channel().await?.exchange_delete("faults".into(), Default::default()).await?)
    }

    /// For `time`, the broker nacks every publish, though the queue that is fed still gets it.
    pub(crate) async fn bind_full_queue(&self, time: Duration) -> anyhow::Result<()> {
        let (channel, mut full) = (self.channel().await?, FieldTable::default());
        full.insert("x-max-length".into(), AMQPValue::LongInt(0));
        full.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
        channel.queue_declare("full".into(), QueueDeclareOptions::durable(), full).await?;
        // The exchange may have just been deleted, and is the instances' to declare.
        let declared = || async {
            let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
            let (channel, kind) = (self.channel().await.ok()?, ExchangeKind::Direct);
            channel.exchange_declare("faults".into(), kind, passive, Default::default()).await.ok()
        };
        wait_for("the exchange to be declared again", declared).await?;
        let (options, arguments) = Default::default();
        channel
            .queue_bind("full".into(), "faults".into(), "bridged".into(), options, arguments)
            .await?;
        tokio::time::sleep(time).await;
        channel.queue_delete("full".into(), Default::default()).await?;
        Ok(())
    }
}

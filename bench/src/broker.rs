//! A throwaway quorum queue on the broker in `AMQP_URL`, and bare lapin on it.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection};

use crate::order::Order;
use crate::tally::{LONGEST_STALL, Tally};
use crate::trial::Trial;

/// As many as the bridge has.
const IN_FLIGHT: usize = 2_000;
const PREFETCH: u16 = 1_000;

pub struct BrokerQueue {
    pub url: String,
    pub name: String,
    channel: Channel,
}

impl BrokerQueue {
    /// Runs `work` on a new queue, and deletes the queue.
    pub async fn with<T>(work: impl AsyncFnOnce(&Self) -> Result<T>) -> Result<T> {
        let url = std::env::var("AMQP_URL").context("AMQP_URL is not set")?;
        let connection = Connection::connect(&url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        let name = format!("mq_bench_{:016x}", fastrand::u64(..));
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        // For the queue of an interrupted run.
        arguments.insert("x-expires".into(), AMQPValue::LongInt(3_600_000));
        channel
            .queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), arguments)
            .await?;

        let queue = Self { url, name, channel };
        let result = work(&queue).await;
        let deleted =
            queue.channel.queue_delete(queue.name.as_str().into(), Default::default()).await;
        let result = result?;
        deleted?;
        Ok(result)
    }

    /// Persistent and mandatory, each with an id and a confirm.
    pub async fn publish(&self, trial: &Trial) -> Result<()> {
        let publish = async |number: usize| {
            let body = serde_json::to_vec(&trial.order(number))?;
            let properties = BasicProperties::default()
                .with_delivery_mode(2)
                .with_message_id(number.to_string().into());
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let sent = self.channel.basic_publish(
                "".into(),
                self.name.as_str().into(),
                options,
                &body,
                properties,
            );
            ensure!(sent.await?.await? == Confirmation::Ack(None), "the broker refused a message");
            Ok(())
        };
        stream::iter(0..trial.size.messages)
            .map(publish)
            .buffer_unordered(IN_FLIGHT)
            .try_collect()
            .await
    }

    /// Takes `messages` with one ack each, and checks that none came twice. Returns when the last came.
    pub async fn consume(&self, messages: usize) -> Result<Instant> {
        self.channel.basic_qos(PREFETCH, Default::default()).await?;
        let (tag, options, arguments) = Default::default();
        let mut consumer =
            self.channel.basic_consume(self.name.as_str().into(), tag, options, arguments).await?;
        let tally = Tally::new(messages);
        for _ in 0..messages {
            let next = tokio::time::timeout(LONGEST_STALL, consumer.next()).await;
            let delivery = next.context("stalled")?.context("the consumer ended")??;
            tally.record(serde_json::from_slice::<Order>(&delivery.data)?.number);
            delivery.ack(Default::default()).await?;
        }
        let end = Instant::now();
        tally.finish(&[]).await.map(|()| end)
    }
}

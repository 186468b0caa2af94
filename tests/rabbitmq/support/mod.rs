//! Exchanges and queues of a test's own, and a plain client beside the bridge.

#[allow(dead_code, unused_imports)]
#[path = "../../queue/support/mod.rs"]
mod database;
pub(crate) mod feeder;
pub(crate) mod peer;
pub(crate) mod private;
pub(crate) mod service;

use std::io::Write;
use std::process::{Command, Stdio};

pub(crate) use database::proxy::{Fault, Proxy};
pub(crate) use database::*;
pub(crate) use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
pub(crate) use lapin::types::{AMQPValue, FieldTable};
pub(crate) use reliable_mq::admin::{By, Filter, Status};
pub(crate) use reliable_mq::rabbitmq::*;
pub(crate) use serde_json::{Value, json};

pub(crate) const BYTES: Topic<Raw> = Topic::new("bytes");
const NAMES: [&str; 8] = ["x", "q", "dlx", "dlq", "ax", "aq", "receipts", "other"];

pub(crate) fn by() -> By {
    By::new("test", "a test")
}

/// Names on one broker that no other test uses. `x` routes the key `jobs` to `q`.
pub(crate) struct Rabbit {
    pub(crate) url: String,
    prefix: String,
}

impl Rabbit {
    pub(crate) fn new() -> Self {
        Self::at(std::env::var("AMQP_URL").expect("run scripts/test, or set AMQP_URL"))
    }

    pub(crate) fn at(url: String) -> Self {
        Self { url, prefix: format!("mq_test_{}", uuid::Uuid::new_v4().simple()) }
    }

    pub(crate) fn name(&self, name: &str) -> String {
        assert!(NAMES.contains(&name));
        format!("{}.{name}", self.prefix)
    }

    pub(crate) fn topology(&self) -> Topology {
        let queue = BrokerQueue::quorum(self.name("q")).bind(self.name("x"), "jobs");
        let queue = queue.dead_letter(self.name("dlx"), self.name("dlq"), "dead");
        Topology::new().exchange(Exchange::direct(self.name("x"))).queue(queue)
    }

    pub(crate) async fn bridge(&self, queue: &Queue) -> Bridge {
        Bridge::to(queue, &self.url).topology(self.topology()).await.unwrap()
    }

    pub(crate) async fn channel(&self) -> lapin::Channel {
        let connection = lapin::Connection::connect(&self.url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        channel
    }

    pub(crate) async fn declare(&self, queue: &str, arguments: FieldTable) {
        let (name, options) = (self.name(queue).into(), QueueDeclareOptions::durable());
        self.channel().await.queue_declare(name, options, arguments).await.unwrap();
    }

    pub(crate) async fn publish(
        &self,
        exchange: &str,
        key: &str,
        all: Vec<(Vec<u8>, BasicProperties)>,
    ) {
        let (channel, mut confirms) = (self.channel().await, Vec::new());
        for (body, properties) in all {
            let publish = channel.basic_publish(
                exchange.into(),
                key.into(),
                Default::default(),
                &body,
                properties,
            );
            confirms.push(publish.await.unwrap());
        }
        for confirm in confirms {
            assert!(confirm.await.unwrap().is_ack());
        }
    }

    pub(crate) async fn publish_jobs(&self, all: impl IntoIterator<Item = (u64, BasicProperties)>) {
        let all =
            all.into_iter().map(|(job, properties)| (job.to_string().into_bytes(), properties));
        self.publish(&self.name("x"), "jobs", all.collect()).await;
    }

    /// Takes deliveries from a queue until `enough` says so.
    pub(crate) async fn take_until(
        &self,
        queue: &str,
        mut enough: impl FnMut(&[Delivery]) -> bool,
    ) -> Vec<Delivery> {
        let (channel, mut taken) = (self.channel().await, Vec::new());
        wait_for(true, async || {
            while !enough(&taken) {
                let got =
                    channel.basic_get(self.name(queue).into(), BasicGetOptions { no_ack: true });
                let Some(got) = got.await.unwrap() else { return false };
                taken.push(got.delivery);
            }
            true
        })
        .await;
        taken
    }

    pub(crate) async fn take(&self, queue: &str, count: usize) -> Vec<Delivery> {
        self.take_until(queue, |taken| taken.len() == count).await
    }

    pub(crate) async fn wait_ready(&self, queue: &str, count: u32) {
        let (channel, options) = (self.channel().await, QueueDeclareOptions::default().passive());
        let look = || channel.queue_declare(self.name(queue).into(), options, Default::default());
        wait_for(count, async || look().await.unwrap().message_count()).await;
    }

    /// Runs a command of `client.py`, which uses pika.
    pub(crate) async fn pika(&self, request: Value) -> Value {
        let mut command = Command::new("python3");
        command.args(["-W", "ignore", "-c", include_str!("client.py")]).env("AMQP_URL", &self.url);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(request.to_string().as_bytes()).unwrap();
        let output =
            tokio::task::spawn_blocking(|| child.wait_with_output()).await.unwrap().unwrap();
        assert!(output.status.success());
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

impl Drop for Rabbit {
    fn drop(&mut self) {
        let (url, names) = (self.url.clone(), NAMES.map(|name| self.name(name)));
        let cleanup = async move {
            let connection = lapin::Connection::connect(&url, Default::default()).await?;
            let channel = connection.create_channel().await?;
            for name in names {
                channel.queue_delete(name.clone().into(), Default::default()).await?;
                channel.exchange_delete(name.into(), Default::default()).await?;
            }
            connection.close(200, "done".into()).await
        };
        // The test's own runtime is held up meanwhile, so no bridge declares them again.
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let timed = async { tokio::time::timeout(Duration::from_secs(10), cleanup).await };
        let _ = std::thread::spawn(move || runtime().block_on(timed)).join();
    }
}

pub(crate) async fn connected(bridge: &Bridge) {
    wait_for(Vec::new(), async || problems(bridge)).await;
}

pub(crate) fn problems(bridge: &Bridge) -> Vec<String> {
    bridge.health().links.into_iter().filter_map(|link| link.problem).collect()
}

pub(crate) async fn wait_problem(bridge: &Bridge, text: &str) {
    wait_for(true, async || problems(bridge).iter().any(|problem| problem.contains(text))).await;
}

pub(crate) fn with_id(id: &str) -> BasicProperties {
    BasicProperties::default().with_message_id(id.into())
}

pub(crate) fn table<const N: usize>(texts: [(&str, &str); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in texts {
        table.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    table
}

pub(crate) fn header(delivery: &Delivery, name: &str) -> Option<String> {
    match delivery.properties.headers().as_ref()?.inner().get(name)? {
        AMQPValue::LongString(text) => Some(text.to_string()),
        AMQPValue::LongLongInt(number) => Some(number.to_string()),
        other => panic!("header {name} is {other:?}"),
    }
}

pub(crate) fn job(delivery: &Delivery) -> u64 {
    serde_json::from_slice(&delivery.data).unwrap()
}

pub(crate) fn sorted_jobs(deliveries: &[Delivery]) -> Vec<u64> {
    let mut jobs: Vec<u64> = deliveries.iter().map(job).collect();
    jobs.sort_unstable();
    jobs
}

/// A handler that writes its payload to `effects` exactly once.
pub(crate) async fn apply(message: Message<u64>) -> Result<(), Failure> {
    let mut tx = message.begin().await?;
    write_effect(&mut tx, message.payload).await?;
    Ok(tx.commit().await?)
}

pub(crate) async fn reach(forwarder: &Forwarder, id: u64, status: JourneyStatus) -> Journey {
    let mut last = None;
    wait_for(status, async || last.insert(forwarder.journey(id).await.unwrap().unwrap()).status)
        .await;
    last.unwrap()
}

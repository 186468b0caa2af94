//! The quiet topic. Another instance sends to it and it has two groups, so that each of its
//! messages needs the scan, the router and a claim.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use reliable_mq::{Config, Outgoing, Topic};
use tokio::time::sleep;

use crate::designs::{CONCURRENCY, Library, Sender};
use crate::figures::{Figure, Figures, millis, percentiles};
use crate::trial::Trial;
use crate::workloads::latency::pace;

pub const USUAL_MESSAGES: usize = 500;
pub const GAP: Duration = Duration::from_millis(10);
/// Short, so that the claims of a crashed neighbour come back soon.
const STUCK_TIMEOUT: Duration = Duration::from_secs(3);
/// Its payloads number the measured messages. Any other message has `null`.
const TOPIC: Topic<Option<usize>> = Topic::new("quiet");
const GROUPS: [&str; 2] = ["points", "email"];
/// Sent first and not counted, since each connection must prepare its statements.
const WARM_UP: usize = 20;
/// How long after the last send a message may still start. One that has not counts as starting then.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Quiet {
    pub trial: Trial,
    /// The neighbour shares its consuming instance.
    pub library: Library,
    /// For each message, when each group started it.
    starts: Arc<Vec<[OnceLock<Instant>; GROUPS.len()]>>,
}

pub fn config() -> Config {
    let mut config = Config::default();
    config.stuck_timeout = STUCK_TIMEOUT;
    config.shutdown_grace = Duration::ZERO;
    config
}

impl Quiet {
    pub async fn open(trial: Trial) -> Result<Self> {
        let library = Library::connect(&trial.database.url, 4, config()).await?;
        let library = library.with_sender(Sender::OtherInstance, &trial.database).await?;
        let starts = Arc::new(vec![<[OnceLock<Instant>; 2]>::default(); trial.size.messages]);
        library.queue.declare(&TOPIC, GROUPS).await?;
        for (index, group) in GROUPS.into_iter().enumerate() {
            let starts = starts.clone();
            let subscription = library.queue.subscribe(&TOPIC).group(group);
            subscription
                .concurrency(CONCURRENCY)
                .handle(move |message| async move {
                    if let Some(number) = message.payload {
                        starts[number][index].get_or_init(Instant::now);
                    }
                    Ok(())
                })
                .await?;
        }
        let quiet = Self { trial, library, starts };
        quiet.trial.database.rest().await?;
        quiet.send((0..WARM_UP).map(|_| Outgoing::new(&None)).collect()).await?;
        Ok(quiet)
    }

    /// A neighbour's size, which follows the number of messages that are measured.
    pub fn scaled(&self, usual: usize) -> usize {
        (usual * self.trial.size.messages).div_ceil(USUAL_MESSAGES)
    }

    pub async fn measure(&self) -> Result<Figures> {
        self.measure_with(|_, message| message).await
    }

    /// Measures while `neighbour` runs, and fails if that does.
    pub async fn measure_beside(
        &self,
        neighbour: impl Future<Output = Result<()>>,
    ) -> Result<Figures> {
        tokio::select! {
            figures = self.measure() => figures,
            Err(error) = neighbour => Err(error),
        }
    }

    pub async fn measure_with(
        &self,
        options: impl Fn(usize, Outgoing<Option<usize>>) -> Outgoing<Option<usize>>,
    ) -> Result<Figures> {
        let messages = (0..self.starts.len()).map(|n| options(n, Outgoing::new(&Some(n))));
        let sends = self.send(messages.collect()).await?;
        let waiting = || self.starts.iter().flatten().filter(|it| it.get().is_none()).count();
        let last_send = Instant::now();
        while waiting() > 0 && last_send.elapsed() < PATIENCE {
            sleep(GAP).await;
        }

        let (never, end) = (waiting(), Instant::now());
        let mut waits = Vec::new();
        for ((_, committed), starts) in sends.iter().zip(&*self.starts) {
            let starts = starts.iter().map(|start| start.get().unwrap_or(&end));
            // A scan can see a row before its sender hears of the commit.
            waits.extend(starts.map(|start| start.saturating_duration_since(*committed)));
        }
        let slowest = sends.iter().map(|(began, committed)| *committed - *began).max();
        let mut figures = percentiles(&waits);
        figures.push(Figure::aside(millis(slowest.unwrap_or_default()), "ms for the slowest send"));
        figures.push(Figure::aside(never as f64, "deliveries never started"));
        Ok(figures)
    }

    /// Returns when each transaction began and committed.
    async fn send(
        &self,
        messages: Vec<Outgoing<Option<usize>>>,
    ) -> Result<Vec<(Instant, Instant)>> {
        let sender = self.library.sender.clone();
        // A task of its own, so that a neighbour's work on this thread does not delay it.
        let sending = tokio::spawn(async move {
            let (mut times, mut next) = (Vec::new(), Instant::now());
            for message in messages {
                pace(&mut next, GAP).await;
                let began = Instant::now();
                let mut tx = sender.begin().await?;
                sender.send_all(&mut tx, &TOPIC, [message]).await?;
                tx.commit().await?;
                times.push((began, Instant::now()));
            }
            Ok(times)
        });
        sending.await?
    }
}

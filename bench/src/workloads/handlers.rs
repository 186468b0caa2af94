//! A drain by handlers that take time. The ideal rate is that of every slot always busy.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Contender, MESSAGES, Workload, drain};
use crate::designs::{CONCURRENCY, Design, Kind, Library, TOPIC};
use crate::figures::{Figure, Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

pub fn sweep() -> Workload {
    // Each point has about three seconds of work.
    let points = [(1, 2), (10, 10), (100, 100), (1_000, 1_000)].map(|(millis, divisor)| {
        let consumers = Consumers::working(Duration::from_millis(millis));
        consumers.contender(&format!("{millis}ms")).share(divisor)
    });
    Workload::new("handlers", "a drain by 32 handlers that take from 0 to 1 s", 96_000)
        .with(drain::plain("0ms").versus("bare", None))
        .with(drain::contender("bare", Kind::BARE))
        .with_all(points)
}

pub fn in_flight() -> Workload {
    let consumers = Consumers { concurrency: 10_000, ..Consumers::working(Duration::from_secs(1)) };
    Workload::new("in-flight", "a drain by 10,000 handlers that take 1 s", 50_000)
        .with(consumers.contender("library"))
}

#[derive(Clone, Copy)]
pub struct Consumers {
    pub instances: usize,
    pub concurrency: usize,
    pub work: Duration,
}

impl Consumers {
    pub fn working(work: Duration) -> Self {
        Self { instances: 1, concurrency: CONCURRENCY, work }
    }

    pub fn contender(self, name: &str) -> Contender {
        Contender::new(name, move |trial| self.drain(trial))
    }

    async fn drain(self, trial: Trial) -> Result<Figures> {
        let messages = trial.size.messages;
        let mut instances = Vec::new();
        for _ in 0..self.instances {
            instances.push(Library::open(&trial.database).await?);
        }
        trial.fill(&instances[0]).await?;

        let (tally, busy) = (Tally::new(messages), Arc::new(Busy::default()));
        let clock = trial.start_clock().await?;
        for instance in &instances {
            let (count, busy) = (tally.handler(), busy.clone());
            instance
                .queue
                .subscribe(&TOPIC)
                .concurrency(self.concurrency)
                .handle(move |message| async move {
                    if !self.work.is_zero() {
                        busy.work(self.work).await;
                    }
                    count(&message.payload);
                    Ok(())
                })
                .await?;
        }
        let consumers: Vec<_> = instances.iter().map(|each| each as &dyn Design).collect();
        tally.finish(&consumers).await?;
        let time = clock.until_settled(consumers[0], messages).await?;

        let mut figures = rate(messages, time, MESSAGES);
        if !self.work.is_zero() {
            let slots = messages.min(self.instances * self.concurrency);
            let ideal = Duration::from_micros(busy.micros.load(Relaxed) / slots as u64);
            figures.push(Figure::new(ideal.div_duration_f64(time), "of the ideal"));
            figures.push(Figure::aside(busy.peak.load(Relaxed) as f64, "handlers at once"));
        }
        Ok(figures)
    }
}

/// Sums the time that handlers really took, since a timer of 1 ms takes nearly two.
#[derive(Default)]
struct Busy {
    micros: AtomicU64,
    running: AtomicUsize,
    peak: AtomicUsize,
}

impl Busy {
    async fn work(&self, time: Duration) {
        self.peak.fetch_max(self.running.fetch_add(1, Relaxed) + 1, Relaxed);
        let start = Instant::now();
        tokio::time::sleep(time).await;
        self.micros.fetch_add(start.elapsed().as_micros() as u64, Relaxed);
        self.running.fetch_sub(1, Relaxed);
    }
}

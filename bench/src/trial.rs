//! One run of one contender: what it is given, and the steps that workloads share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use chrono::NaiveDateTime;
use sqlx::AssertSqlSafe;
use tokio::task::JoinSet;

use crate::database::Database;
use crate::designs::{Design, PRODUCERS};
use crate::order::Order;
use crate::tally::Tally;

const BATCH_MESSAGES: usize = 1_000;
/// Below the packet limit of every server on its defaults.
const BATCH_BYTES: usize = 8 << 20;

#[derive(Clone, Copy)]
pub struct Size {
    pub messages: usize,
    pub payload_bytes: usize,
}

#[derive(Clone)]
pub struct Trial {
    pub database: Database,
    pub size: Size,
}

impl Trial {
    pub fn order(&self, number: usize) -> Order {
        Order::new(number, self.size.payload_bytes)
    }

    /// All the orders, in the batches that one transaction sends.
    pub fn batches(&self) -> impl Iterator<Item = Vec<Order>> + '_ {
        let length = (BATCH_BYTES / self.size.payload_bytes).clamp(1, BATCH_MESSAGES);
        (0..self.size.messages).step_by(length).map(move |first| {
            let end = self.size.messages.min(first + length);
            (first..end).map(|number| self.order(number)).collect()
        })
    }

    /// Stores the backlog, and lets the server come to rest.
    pub async fn fill(&self, design: &dyn Design) -> Result<()> {
        for batch in self.batches() {
            design.fill(&batch).await?;
        }
        self.database.rest().await
    }

    /// Shares the orders among `tasks` tasks, and returns the time they took.
    pub async fn in_parallel<F, Fut>(&self, tasks: usize, work: F) -> Result<Duration>
    where
        F: FnOnce(Order) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<()>> + Send,
    {
        let start = Instant::now();
        let next = Arc::new(AtomicUsize::new(0));
        let mut running = JoinSet::new();
        for _ in 0..tasks {
            let (trial, next, work) = (self.clone(), next.clone(), work.clone());
            running.spawn(async move {
                loop {
                    let number = next.fetch_add(1, Relaxed);
                    if number >= trial.size.messages {
                        return Ok(());
                    }
                    work.clone()(trial.order(number)).await?;
                }
            });
        }
        join(running).await?;
        Ok(start.elapsed())
    }

    /// Has the producers place every order, and returns the time they took.
    pub async fn place_all(&self, design: Arc<dyn Design>) -> Result<Duration> {
        let place = |order| async move { design.place(order).await.map(drop) };
        self.in_parallel(PRODUCERS, place).await
    }

    /// Handles all that was sent, checks it, and returns the time until the last settle.
    pub async fn drain(&self, design: &dyn Design) -> Result<Duration> {
        let tally = Tally::new(self.size.messages);
        let clock = self.start_clock().await?;
        design.consume(tally.handler()).await?;
        tally.finish(&[design]).await?;
        clock.until_settled(design, self.size.messages).await
    }

    pub async fn start_clock(&self) -> Result<Clock> {
        let mut connection = self.database.connect().await?;
        let start =
            sqlx::query_scalar("SELECT UTC_TIMESTAMP(6)").fetch_one(&mut connection).await?;
        let database = self.database.clone();
        Ok(Clock { database, start })
    }

    pub async fn check_orders(&self) -> Result<()> {
        let sql = "SELECT COUNT(*), COUNT(DISTINCT number) FROM orders";
        let mut connection = self.database.connect().await?;
        let (rows, distinct): (i64, i64) = sqlx::query_as(sql).fetch_one(&mut connection).await?;
        let expected = self.size.messages as i64;
        ensure!(
            rows == expected && distinct == expected,
            "{rows} business rows, {distinct} of them distinct, for {expected} orders"
        );
        Ok(())
    }
}

/// Times by the rows' own `updated_at`: polling for the end would load the server, and the
/// return of a shutdown would count work that is no part of the run.
pub struct Clock {
    database: Database,
    start: NaiveDateTime,
}

impl Clock {
    /// Checks that `expected` messages were done since the start and no due one is left.
    pub async fn until_settled(&self, design: &dyn Design, expected: usize) -> Result<Duration> {
        let sql = format!(
            "SELECT COUNT(IF(status = 2 AND updated_at >= ?, 1, NULL)),
                COUNT(IF(status <> 2 AND execute_at <= UTC_TIMESTAMP(6), 1, NULL)), MAX(updated_at)
            FROM {}",
            design.table()
        );
        let (done, left, end): (i64, i64, Option<NaiveDateTime>) =
            sqlx::query_as(AssertSqlSafe(sql))
                .bind(self.start)
                .fetch_one(&mut self.database.connect().await?)
                .await?;
        ensure!(
            done == expected as i64 && left == 0,
            "{done} of {expected} messages are done, and {left} are not"
        );
        Ok((end.context("the table is empty")? - self.start).to_std()?)
    }
}

/// Waits for every task. The first error cancels the rest.
pub async fn join(mut tasks: JoinSet<Result<()>>) -> Result<()> {
    while let Some(result) = tasks.join_next().await {
        result??;
    }
    Ok(())
}

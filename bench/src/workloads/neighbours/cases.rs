//! The bad neighbours. Each sets itself up, has the quiet topic measured, and lets go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reliable_mq::{Amended, Outgoing, Raw, SubscribeBuilder, Topic};
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use url::Url;

use super::quiet::{GAP, Quiet, config};
use crate::designs::{CONCURRENCY, Library};
use crate::figures::Figures;
use crate::tally::LONGEST_STALL;
use crate::workloads::latency::pace;

const NOISY: Topic<Raw> = Topic::new("noisy");
const REPEATABLE_READ: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ";
const HOUR: Duration = Duration::from_secs(3600);
const SECOND: Duration = Duration::from_secs(1);
const SUSPECTS: usize = 500;

/// Counts the calls of a neighbour's handler, so that a case can wait until it is under way.
#[derive(Clone)]
struct Calls(Arc<Semaphore>);

impl Calls {
    fn new() -> Self {
        Self(Arc::new(Semaphore::new(0)))
    }

    /// Returns how many there have been.
    fn add(&self) -> usize {
        self.0.add_permits(1);
        self.0.available_permits()
    }

    async fn reach(&self, count: usize) -> Result<()> {
        let reached = async {
            while self.0.available_permits() < count {
                sleep(GAP).await;
            }
        };
        timeout(LONGEST_STALL, reached).await.context("the neighbour did not get under way")
    }
}

fn noisy(quiet: &Quiet) -> SubscribeBuilder<Raw> {
    quiet.library.queue.subscribe(&NOISY)
}

async fn consume(subscription: SubscribeBuilder<Raw>) -> Result<Calls> {
    let calls = Calls::new();
    let count = calls.clone();
    let handler = move |_| async move {
        count.add();
        Ok(())
    };
    subscription.concurrency(CONCURRENCY).handle(handler).await?;
    Ok(calls)
}

/// Inserts `count` rows by plain SQL. `row` gives the values of each, from its number.
async fn insert(
    connection: &mut MySqlConnection,
    (count, columns): (usize, &str),
    row: impl Fn(usize) -> String,
) -> Result<()> {
    for first in (0..count).step_by(5000) {
        let rows: Vec<_> = (first..count.min(first + 5000)).map(&row).collect();
        let sql = format!("INSERT INTO mq_message ({columns}) VALUES ({})", rows.join("), ("));
        connection.execute(AssertSqlSafe(sql)).await?;
    }
    Ok(())
}

/// The same, in a transaction of its own, so that the rows appear at once.
async fn plant(quiet: &Quiet, shape: (usize, &str), row: impl Fn(usize) -> String) -> Result<()> {
    let mut tx = quiet.library.pool.begin().await?;
    insert(&mut tx, shape, row).await?;
    Ok(tx.commit().await?)
}

async fn backlog(quiet: &Quiet, count: usize, bytes: usize) -> Result<()> {
    plant(quiet, (count, "topic, payload"), |_| format!("'noisy', REPEAT('x', {bytes})")).await
}

pub async fn open_duplicates(quiet: &Quiet) -> Result<Figures> {
    open_transaction(quiet, false).await
}

pub async fn open_cancels(quiet: &Quiet) -> Result<Figures> {
    open_transaction(quiet, true).await
}

/// One transaction cancels, or sends again, each message of a stream, and stays open throughout.
async fn open_transaction(quiet: &Quiet, cancels: bool) -> Result<Figures> {
    consume(noisy(quiet)).await?;
    let Library { sender, pool, .. } = &quiet.library;
    let mut open = pool.begin_with(AssertSqlSafe(format!("{REPEATABLE_READ}; BEGIN"))).await?;
    let stream = async {
        let mut next = Instant::now();
        for number in 0_u64.. {
            pace(&mut next, GAP).await;
            let key = format!("order:{number:09}");
            let message = || Outgoing::new(&Raw(vec![b'x'; 2000])).dedup_key(&key).delay(HOUR);
            let mut tx = sender.begin().await?;
            sender.send_all(&mut tx, &NOISY, [message()]).await?;
            tx.commit().await?;
            if cancels {
                ensure!(sender.cancel(&mut open, &NOISY, &key).await? == Amended::InTime);
            } else {
                // So that the duplicate's row follows one of the quiet topic's.
                pace(&mut next, GAP).await;
                ensure!(sender.send_all(&mut open, &NOISY, [message()]).await?[0].duplicate);
            }
        }
        Ok(())
    };
    quiet.measure_beside(stream).await
}

/// A million delayed messages that have not been committed.
pub async fn uncommitted(quiet: &Quiet) -> Result<Figures> {
    consume(noisy(quiet)).await?;
    let mut open = quiet.library.pool.begin().await?;
    let shape = (quiet.scaled(1_000_000), "topic, payload, execute_at");
    insert(&mut open, shape, |_| "'noisy', '', '2100-01-01'".into()).await?;
    let figures = quiet.measure().await?;
    // A rollback would take as long as the inserts.
    open.commit().await?;
    Ok(figures)
}

/// A snapshot keeps the dead index entries of a drain from being purged.
pub async fn old_snapshot(quiet: &Quiet) -> Result<Figures> {
    let count = quiet.scaled(200_000);
    backlog(quiet, count, 0).await?;
    let begin = format!("{REPEATABLE_READ}; START TRANSACTION WITH CONSISTENT SNAPSHOT");
    let snapshot = quiet.library.pool.begin_with(AssertSqlSafe(begin)).await?;
    consume(noisy(quiet)).await?.reach(count).await?;
    let figures = quiet.measure().await?;
    // It fails if the connection, and so the snapshot, was lost on the way.
    snapshot.commit().await?;
    Ok(figures)
}

/// Expired messages stand ahead, in the quiet topic itself.
pub async fn expired(quiet: &Quiet) -> Result<Figures> {
    let shape = (quiet.scaled(10_000), "topic, payload, expires_at");
    plant(quiet, shape, |_| "'quiet', 'null', '2020-01-01'".into()).await?;
    quiet.measure().await
}

/// A flood on one ordering key of the quiet topic, whose measured messages each have another.
pub async fn one_key(quiet: &Quiet) -> Result<Figures> {
    let shape = (quiet.scaled(100_000), "topic, payload, ordering_key");
    plant(quiet, shape, |_| "'quiet', 'null', 'flood'".into()).await?;
    quiet.measure_with(|number, message| message.ordering_key(number.to_string())).await
}

/// A batch that was in two crashes, and whose handler takes 200 ms.
pub async fn suspects(quiet: &Quiet) -> Result<Figures> {
    backlog(quiet, SUSPECTS, 0).await?;
    for _ in 0..2 {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--crash").env("DATABASE_URL", quiet.trial.database.url.as_str());
        let status = command.kill_on_drop(true).status().await?;
        ensure!(status.success(), "the crashing process: {status}");
    }
    let calls = Calls::new();
    let count = calls.clone();
    let handler = move |_| async move {
        count.add();
        sleep(SECOND / 5).await;
        Ok(())
    };
    noisy(quiet).handle_batch(SUSPECTS, SECOND, handler).await?;
    calls.reach(1).await?;
    quiet.measure().await
}

/// The process that crashes. It exits in its first batch, with its claims unsettled.
pub async fn crash(url: &Url) -> Result<()> {
    let library = Library::connect(url, 2, config()).await?;
    let exit = |_| async { std::process::exit(0) };
    library.queue.subscribe(&NOISY).handle_batch(SUSPECTS, HOUR, exit).await?;
    sleep(LONGEST_STALL).await;
    bail!("no batch came")
}

/// A batch handler of large payloads is quick, so that it claims ahead, and then hangs.
pub async fn hung_batch(quiet: &Quiet) -> Result<Figures> {
    const QUICK_CALLS: usize = 10;
    backlog(quiet, 100, 384 << 10).await?;
    let calls = Calls::new();
    let count = calls.clone();
    let handler = move |_| async move {
        if count.add() > QUICK_CALLS { std::future::pending().await } else { Ok(()) }
    };
    noisy(quiet).handle_batch(4, HOUR, handler).await?;
    calls.reach(QUICK_CALLS + 1).await?;
    quiet.measure().await
}

/// The largest payload goes by plain SQL to 200 groups.
pub async fn many_groups(quiet: &Quiet) -> Result<Figures> {
    let names: Vec<_> = (0..quiet.scaled(200)).map(|index| format!("group-{index}")).collect();
    quiet.library.queue.declare(&NOISY, names.iter().map(String::as_str)).await?;
    for name in names {
        consume(noisy(quiet).group(name)).await?;
    }
    backlog(quiet, 1, 4 << 20).await?;
    quiet.measure().await
}

/// A batch handler that cannot fill its batches, over a backlog on five ordering keys.
pub async fn ordered_batch(quiet: &Quiet) -> Result<Figures> {
    let shape = (quiet.scaled(10_000), "topic, payload, ordering_key");
    plant(quiet, shape, |number| format!("'noisy', '', {}", number % 5)).await?;
    noisy(quiet).handle_batch(100, SECOND, |_| async { Ok(()) }).await?;
    quiet.measure().await
}

/// A stream of messages, of which a trigger keeps each thirtieth from being settled.
pub async fn failing_settle(quiet: &Quiet) -> Result<Figures> {
    let pool = &quiet.library.pool;
    pool.execute(
        "CREATE TRIGGER refuse BEFORE UPDATE ON mq_message FOR EACH ROW
        IF NEW.status = 2 AND NEW.payload = 'bad' THEN SIGNAL SQLSTATE '45000'; END IF",
    )
    .await?;
    consume(noisy(quiet)).await?;
    let stream = async {
        loop {
            let row = |number| format!("'noisy', '{}'", if number == 0 { "bad" } else { "good" });
            plant(quiet, (30, "topic, payload"), row).await?;
            sleep(SECOND).await;
        }
    };
    let figures = quiet.measure_beside(stream).await?;
    pool.execute("DROP TRIGGER refuse").await?;
    Ok(figures)
}

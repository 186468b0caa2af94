//! Real processes to kill and freeze. Each is this test program, run again with a script.

use std::process::{Child, Command, Stdio};

use serde::{Deserialize, Serialize};

use super::*;

/// The test that begins by calling [`run_if_child`].
const ENTRY: &str = "crashes::a_killed_instance_loses_nothing";
const VARIABLE: &str = "RELIABLE_MQ_TEST_WORKER";
pub(crate) const STUCK_TIMEOUT: Duration = ms(1500);

/// What a worker's handler does. It always writes its payload to `effects`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Script {
    pub(crate) group: String,
    pub(crate) concurrency: usize,
    /// Writes through `message.begin()`.
    pub(crate) exactly_once: bool,
    /// Waits this long before it writes.
    pub(crate) pause: Duration,
    /// Kills the process on this payload.
    pub(crate) poison: Option<u64>,
    /// Also consumes [`OTHER`], where the poison kills it too.
    pub(crate) consumes_other: bool,
    /// Only this payload pauses. It notes each start in `effects`, under `started`.
    pub(crate) slow: Option<u64>,
    /// Handles batches of this size, and writes each batch's length in place of its payloads.
    pub(crate) batch: Option<usize>,
    /// Fails for good, and kills the process in the dead-letter callback of message 1.
    pub(crate) die_in_callback: bool,
    /// A rate limit, for each second.
    pub(crate) rate: Option<u32>,
    /// A global concurrency.
    pub(crate) slots: Option<usize>,
    /// Also sends to [`OTHER`] at this interval.
    pub(crate) tick: Option<Duration>,
}

impl Script {
    pub(crate) fn new(concurrency: usize) -> Self {
        Self { group: DEFAULT_GROUP.into(), concurrency, ..Self::default() }
    }
}

pub(crate) struct Worker(Child);

impl Worker {
    pub(crate) fn start(db: &Db, script: &Script) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", ENTRY]).stdin(Stdio::piped()).stdout(Stdio::null());
        command.env(VARIABLE, serde_json::to_string(&(&db.name, script)).unwrap());
        Self(command.spawn().unwrap())
    }

    pub(crate) fn signal(&self, name: &str) {
        signal(name, self.0.id());
    }

    pub(crate) fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }
}

/// Dropping a worker is `kill -9`.
impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn signal(name: &str, process: u32) {
    let status = Command::new("sh").args(["-c", &format!("kill -s {name} {process}")]).status();
    assert!(status.unwrap().success());
}

fn die() -> ! {
    signal("KILL", std::process::id());
    std::process::abort()
}

pub(crate) async fn run_if_child() {
    let Ok(json) = std::env::var(VARIABLE) else { return };
    let (database, script): (String, Script) = serde_json::from_str(&json).unwrap();
    let pool = MySqlPool::connect_with(options_of(&database)).await.unwrap();
    let config = config(|config| config.stuck_timeout = STUCK_TIMEOUT);
    let queue = Queue::with_config(pool.clone(), config).await.unwrap();

    let mut subscription =
        queue.subscribe(&JOBS).group(&script.group).concurrency(script.concurrency);
    if let Some(rate) = script.rate {
        subscription = subscription.rate_limit(rate, ms(1000));
    }
    if let Some(slots) = script.slots {
        subscription = subscription.global_concurrency(slots);
    }
    #[cfg(feature = "cron")]
    if let Some(tick) = script.tick {
        queue.schedule("tick", &OTHER, &0).catch_up(CatchUp::UpTo(1000)).every(tick).await.unwrap();
    }
    if script.die_in_callback {
        subscription = subscription
            .on_dead_letter(|dead| async move { if dead.id == 1 { die() } else { Ok(()) } });
    }
    let batch_pool = pool.clone();
    let batch_handler = move |batch: Vec<Message<u64>>| async move {
        if batch.iter().any(|message| script.poison == Some(message.payload)) {
            die();
        }
        sleep(script.pause).await;
        Ok(write_effect(&mut *batch_pool.acquire().await?, batch.len() as u64).await?)
    };
    let handler = move |message: Message<u64>| async move {
        if script.poison == Some(message.payload) {
            die();
        }
        if let Some(slow) = script.slow {
            if slow != message.payload {
                return Ok(());
            }
            pool.execute("INSERT INTO effects (grp, n) VALUES ('started', 0)").await?;
        }
        if script.die_in_callback {
            return Err(Failure::permanent("hopeless"));
        }
        let insert = sqlx::query("INSERT INTO effects (grp, n) VALUES (?, ?)");
        let insert = insert.bind(&message.group).bind(message.payload);
        if script.exactly_once {
            let mut tx = message.begin().await?;
            sleep(script.pause).await;
            insert.execute(&mut *tx).await?;
            tx.commit().await?;
        } else {
            sleep(script.pause).await;
            insert.execute(&pool).await?;
        }
        Ok(())
    };
    if script.consumes_other {
        queue.subscribe(&OTHER).handle(handler.clone()).await.unwrap();
    }
    match script.batch {
        Some(size) => subscription.handle_batch(size, ms(1000), batch_handler).await.unwrap(),
        None => subscription.handle(handler).await.unwrap(),
    }

    // Standard input closes when the test ends, however it ends.
    let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
    std::process::exit(0);
}

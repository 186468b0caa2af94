//! A feed in a real process, to kill and to freeze: this test program, run again.

use std::process::{Child, Command, Stdio};

use super::*;

/// The test that begins by calling [`run_if_child`].
const ENTRY: &str = "order::a_standby_takes_over_in_order_from_a_killed_feed";
const VARIABLE: &str = "RELIABLE_MQ_TEST_FEEDER";
pub(crate) const PREFETCH: u16 = 50;

/// Dropping it is `kill -9`.
pub(crate) struct Feeder(Child);

/// With it, the broker drops a silent connection within six seconds.
pub(crate) fn impatient(url: &str) -> String {
    format!("{url}?heartbeat=2")
}

impl Feeder {
    pub(crate) fn start(db: &Db, rabbit: &Rabbit) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", ENTRY]).stdin(Stdio::piped()).stdout(Stdio::null());
        command.env(VARIABLE, format!("{} {}", db.name, rabbit.name("q")));
        Self(command.env("AMQP_URL", impatient(&rabbit.url)).spawn().unwrap())
    }

    pub(crate) fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Feeder {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(crate) async fn run_if_child() {
    let Ok(names) = std::env::var(VARIABLE) else { return };
    let (database, source) = names.split_once(' ').unwrap();
    let pool = sqlx::MySqlPool::connect_with(options_of(database)).await.unwrap();
    let config = config(|config| config.stuck_timeout = ms(3000));
    let queue = Queue::with_config(pool, config).await.unwrap();
    let bridge = Bridge::to(&queue, std::env::var("AMQP_URL").unwrap()).await.unwrap();
    bridge.feed(source, &JOBS).prefetch(PREFETCH).await.unwrap();
    // Standard input closes when the test ends, however it ends.
    let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
    std::process::exit(0);
}

//! Other programs beside the bridge: a few lines of pika, and the operator's view of the trouble.

use super::*;

impl Rabbit {
    /// Runs Python statements after `peer.py`, and returns what they print. Each of this test's names,
    /// such as `x` and `q`, is a variable.
    pub(crate) async fn peer(&self, statements: &str) -> String {
        let names: String = NAMES.map(|name| format!("{name} = {:?}\n", self.name(name))).concat();
        let script =
            format!("{}\n{names}{statements}\nconnection.close()", include_str!("peer.py"));
        let mut command = tokio::process::Command::new("python3");
        command.args(["-W", "ignore", "-c", &script]).env("AMQP_URL", &self.url).kill_on_drop(true);
        let output = in_time(command.output()).await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }
}

/// Waits until the bridge's health, the queue's health and `doctor` all tell of `text`, or none does.
pub(crate) async fn wait_reported(db: &Db, queue: &Queue, bridge: &Bridge, text: &str, told: bool) {
    let tells = |all: Vec<String>| all.iter().any(|each| each.contains(text));
    wait_for([told; 3], async || {
        let findings = admin::doctor(&db.pool).await.unwrap();
        let bad = findings.into_iter().filter(|finding| finding.level > admin::Level::Ok);
        [problems(bridge), queue.health().await.warnings, bad.map(|it| it.text).collect()]
            .map(tells)
    })
    .await;
}

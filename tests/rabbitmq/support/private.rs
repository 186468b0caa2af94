//! A broker of one test's own, to kill and to starve.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::{Duration, Instant, ms, sleep};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");
const LONGEST_START: Duration = Duration::from_secs(120);

pub(crate) struct PrivateBroker {
    pub(crate) url: String,
    pub(crate) dir: PathBuf,
    process: Option<Child>,
}

impl PrivateBroker {
    /// It takes bodies of up to 1 MiB.
    pub(crate) async fn new() -> Self {
        let mut broker = Self::unstarted();
        broker.start().await;
        broker
    }

    pub(crate) fn unstarted() -> Self {
        let dir =
            std::env::temp_dir().join(format!("reliable-mq.{}", uuid::Uuid::new_v4().simple()));
        std::fs::create_dir(&dir).unwrap();
        Self { url: String::new(), dir, process: None }
    }

    pub(crate) async fn start(&mut self) {
        let _ = std::fs::remove_file(self.dir.join("url"));
        // Standard input closes when the test ends, however it ends.
        let mut command = Command::new("bash");
        command.args([
            "-c",
            r#"("$0" serve "$1"; kill -KILL 0) </dev/null & read -r; kill -KILL 0"#,
            SCRIPT,
        ]);
        command.arg(&self.dir).env("BROKER_SETTINGS", "max_message_size = 1048576");
        let process =
            self.process.insert(command.stdin(Stdio::piped()).process_group(0).spawn().unwrap());
        let began = Instant::now();
        self.url = loop {
            if let Ok(url) = std::fs::read_to_string(self.dir.join("url")) {
                break url.trim().to_owned();
            }
            assert!(process.try_wait().unwrap().is_none() && began.elapsed() < LONGEST_START);
            sleep(ms(50)).await;
        };
    }

    /// `kill -9`.
    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.wait();
        }
    }

    pub(crate) async fn control(&self, arguments: &[&str]) {
        let mut command = tokio::process::Command::new(SCRIPT);
        let output = command.arg("ctl").arg(&self.dir).args(arguments).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for PrivateBroker {
    fn drop(&mut self) {
        self.kill();
        let _ = std::fs::remove_dir_all(&self.dir);
    }
}

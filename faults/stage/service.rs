//! A server that `scripts/server` or `scripts/broker` runs.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::bail;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::{Clock, wait_for};

pub(crate) struct Service {
    script: &'static str,
    pub(super) directory: PathBuf,
    /// Runs it as another user.
    pub(super) user: Option<u32>,
    /// Runs it by this clock.
    pub(super) clock: Option<Clock>,
    child: Option<Child>,
}

impl Service {
    pub(super) fn new(script: &'static str, directory: PathBuf) -> Self {
        Self { script, directory, user: None, clock: None, child: None }
    }

    /// Returns its URL, once it is ready.
    pub(crate) async fn start(&mut self, options: &[String]) -> anyhow::Result<String> {
        let url = self.directory.join("url");
        let _ = std::fs::remove_file(&url);
        std::fs::create_dir_all(&self.directory)?;
        let mut command = Command::new(self.script);
        if let Some(user) = self.user {
            std::os::unix::fs::chown(&self.directory, Some(user), Some(user))?;
            command.uid(user).gid(user);
        }
        command.envs(self.clock.iter().flat_map(Clock::environment));
        command.arg("serve").arg(&self.directory).args(options).stdin(Stdio::null());
        let child = self.child.insert(command.process_group(0).spawn()?);
        tokio::select! {
            url = wait_for(self.script, || async { std::fs::read_to_string(&url).ok() }) => Ok(url?.trim().into()),
            status = child.wait() => bail!("{} ended with {}", self.script, status?),
        }
    }

    /// kill -9. Returns once nothing of it is left to hold its port or its files.
    pub(crate) async fn kill(&mut self) -> anyhow::Result<()> {
        self.signal(Signal::KILL);
        if let Some(mut child) = self.child.take() {
            child.wait().await?;
        }
        let url = std::fs::read_to_string(self.directory.join("url"))?;
        let port = url::Url::parse(url.trim())?.port().unwrap_or_default();
        let refused =
            || async { tokio::net::TcpStream::connect(("127.0.0.1", port)).await.err().map(drop) };
        wait_for("a killed server to let go of its port", refused).await
    }

    /// Whether the broker's queues hold nothing, not even unacknowledged.
    pub(crate) async fn is_empty(&self) -> anyhow::Result<bool> {
        let mut list = Command::new(self.script);
        list.arg("ctl").arg(&self.directory).args([
            "list_queues",
            "--no-table-headers",
            "messages",
        ]);
        let counts = String::from_utf8(list.output().await?.stdout)?;
        Ok(!counts.trim().is_empty() && counts.split_whitespace().all(|count| count == "0"))
    }

    pub(super) fn signal(&self, signal: Signal) {
        let id = self.child.as_ref().and_then(Child::id);
        if let Some(group) = id.and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(group, signal);
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

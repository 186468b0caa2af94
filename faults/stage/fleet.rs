//! The place of one instance: its network, its clock, and the process that fills it.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

use super::{Clock, Database, Weather, proxy};
use crate::history::{Event, Process, Recorder};
use crate::instance::{Order, Role};

/// Long enough to start or stop through any other fault.
const PATIENCE: Duration = Duration::from_secs(90);
static PROCESSES: AtomicU64 = AtomicU64::new(1);

pub(crate) struct Slot {
    pub(crate) weather: Arc<parking_lot::Mutex<Weather>>,
    /// Held by whichever fault is at work on this instance.
    instance: Mutex<Instance>,
}

pub(crate) struct Instance {
    role: Role,
    urls: [(&'static str, String); 2],
    clock: Clock,
    recorder: Recorder,
    child: Option<Child>,
    /// It has been told to drain, which holds for a later process too.
    draining: bool,
}

impl Slot {
    pub(super) async fn new(
        role: Role,
        database: &Database,
        amqp_url: &str,
        clock: Clock,
        recorder: Recorder,
    ) -> anyhow::Result<Self> {
        let weather = Arc::default();
        let port = proxy::serve(database.port.subscribe(), Arc::clone(&weather)).await?;
        let urls =
            [("DATABASE_URL", database.application_url(port)), ("AMQP_URL", amqp_url.into())];
        let mut instance = Instance { role, urls, clock, recorder, child: None, draining: false };
        instance.start().await?;
        Ok(Self { weather, instance: Mutex::new(instance) })
    }

    pub(crate) async fn take(&self) -> MutexGuard<'_, Instance> {
        self.instance.lock().await
    }

    /// `None` while a fault has the instance.
    pub(crate) fn resident_kib(&self) -> Option<u64> {
        let id = self.instance.try_lock().ok()?.child.as_ref()?.id()?;
        let status = std::fs::read_to_string(format!("/proc/{id}/status")).ok()?;
        status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()
    }
}

impl Instance {
    pub(crate) fn process(&self) -> Process {
        self.role.process
    }

    /// Starts a new process, and waits until it has subscribed.
    pub(crate) async fn start(&mut self) -> anyhow::Result<()> {
        self.role.process = PROCESSES.fetch_add(1, Relaxed);
        let log = File::create(self.role.history.join(format!("{}.log", self.role.process)))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--instance").arg(serde_json::to_string(&self.role)?).envs(self.urls.clone());
        command.envs(self.clock.environment());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).kill_on_drop(true);
        let child = self.child.insert(command.spawn()?);
        let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let ready = timeout(PATIENCE, lines.next_line()).await;
        ensure!(matches!(ready, Ok(Ok(Some(_)))), "process {} did not start", self.role.process);
        if self.draining { self.order(Order::Drain).await } else { Ok(()) }
    }

    pub(crate) async fn order(&mut self, order: Order) -> anyhow::Result<()> {
        self.draining |= matches!(order, Order::Drain);
        let line = serde_json::to_string(&order)? + "\n";
        let input = self.child.as_mut().and_then(|child| child.stdin.as_mut());
        // A process that has died is reported when it is stopped.
        let _ = input.context("no process")?.write_all(line.as_bytes()).await;
        Ok(())
    }

    pub(crate) fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        let id = self.child.as_ref().and_then(Child::id).context("no process")?;
        Ok(kill_process(Pid::from_raw(id.cast_signed()).context("no process")?, signal)?)
    }

    /// Waits for the process to end by `signal`, or with none, asks it to shut down.
    pub(crate) async fn end(&mut self, signal: Option<Signal>) -> anyhow::Result<()> {
        let mut child = self.child.take().context("no process")?;
        let _open = child.stdin.take().filter(|_| signal.is_some());
        let expected = |status: &std::process::ExitStatus| match signal {
            Some(signal) => status.signal() == Some(signal.as_raw()),
            None => status.success(),
        };
        let how = match timeout(PATIENCE, child.wait()).await {
            Ok(Ok(status)) if expected(&status) => return Ok(()),
            Ok(status) => status?.to_string(),
            Err(_) => "it did not end".into(),
        };
        self.recorder.record(Event::Died { process: self.process(), how });
        Ok(())
    }

    pub(crate) fn skew(&self, seconds: i64) -> std::io::Result<()> {
        self.clock.set(seconds)
    }
}

//! The thread that heartbeats run on, because a handler may block every thread of the application's runtime.

use std::io;
use std::sync::{Arc, Weak};

use tokio::runtime::{self, Handle};
use tokio::sync::{Mutex, oneshot};

/// It runs for as long as it has work. The queues of several databases share one.
#[derive(Debug, Default)]
pub(crate) struct Thread(Mutex<Weak<Running>>);

#[derive(Debug)]
struct Running {
    runtime: Handle,
    _stop_on_drop: oneshot::Sender<()>,
}

impl Thread {
    /// `work` goes on to its end, even if this future is dropped.
    pub(crate) async fn run(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let running = self.running().await?;
        let task = running.runtime.clone().spawn(async move {
            work.await;
            running
        });
        task.await.map(drop).map_err(io::Error::other)
    }

    async fn running(&self) -> io::Result<Arc<Running>> {
        let mut known = self.0.lock().await;
        if let Some(running) = known.upgrade() {
            return Ok(running);
        }
        let ((started, start), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        std::thread::Builder::new().name("mq-heartbeat".into()).spawn(move || {
            match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        let runtime = start.await.map_err(io::Error::other)??;
        let running = Arc::new(Running { runtime, _stop_on_drop: stop });
        *known = Arc::downgrade(&running);
        Ok(running)
    }
}

//! Serving the requests of many tasks with one call to the database.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::store::{self, Store};

const MOST_AT_ONCE: usize = 500;

pub(crate) type Answer<A> = Result<A, Arc<store::Error>>;
type Asked<Q, A> = (Arc<Q>, oneshot::Sender<Answer<A>>);
/// Gives one answer for each request, in their order.
type Serve<Q, A> = for<'a> fn(&'a Store, &'a [Arc<Q>]) -> BoxFuture<'a, store::Result<Vec<A>>>;

/// A lone request is served at once. Those that come meanwhile go together in the next call.
pub(crate) struct Gather<Q, A> {
    store: Arc<Store>,
    serve: Serve<Q, A>,
    /// `None` while no task is serving.
    waiting: Mutex<Option<Vec<Asked<Q, A>>>>,
}

impl<Q: Send + Sync + 'static, A: Send + 'static> Gather<Q, A> {
    pub(crate) fn new(store: &Arc<Store>, serve: Serve<Q, A>) -> Arc<Self> {
        Arc::new(Self { store: store.clone(), serve, waiting: Mutex::new(None) })
    }

    pub(crate) async fn ask(self: &Arc<Self>, request: &Arc<Q>) -> Answer<A> {
        let (sender, answer) = oneshot::channel();
        let is_served = {
            let mut waiting = self.waiting.lock();
            let is_served = waiting.is_some();
            waiting.get_or_insert_default().push((request.clone(), sender));
            is_served
        };
        if !is_served {
            tokio::spawn(Serving(Some(self.clone())).run());
        }
        let gone = || Arc::new(store::Error::unexpected("the runtime is shutting down"));
        answer.await.unwrap_or_else(|_| Err(gone()))
    }

    async fn serve_all(&self) {
        loop {
            // The tasks that the last answers have woken may be about to ask again.
            tokio::task::yield_now().await;
            let Some(batch) = self.next_batch() else { return };
            let mut parts = vec![batch];
            while let Some(mut part) = parts.pop() {
                let requests: Vec<Arc<Q>> = part.iter().map(|(it, _)| it.clone()).collect();
                match (self.serve)(&self.store, &requests).await {
                    Ok(answers) => {
                        part.into_iter()
                            .zip(answers)
                            .for_each(|((_, to), it)| drop(to.send(Ok(it))));
                    }
                    // Halved until the request at fault is found, so that it fails no other.
                    Err(error) if part.len() > 1 && !error.is_outage() => {
                        parts.extend([part.split_off(part.len() / 2), part]);
                    }
                    Err(error) => {
                        let error = Arc::new(error);
                        part.into_iter().for_each(|(_, to)| drop(to.send(Err(error.clone()))));
                    }
                }
            }
        }
    }

    fn next_batch(&self) -> Option<Vec<Asked<Q, A>>> {
        let mut waiting = self.waiting.lock();
        waiting.take_if(|waiting| waiting.is_empty());
        waiting.as_mut().map(|waiting| waiting.drain(..waiting.len().min(MOST_AT_ONCE)).collect())
    }
}

/// The task that serves. Its runtime may shut down while callers on other runtimes go on.
struct Serving<Q, A>(Option<Arc<Gather<Q, A>>>);

impl<Q: Send + Sync + 'static, A: Send + 'static> Serving<Q, A> {
    async fn run(mut self) {
        if let Some(gather) = &self.0 {
            gather.serve_all().await;
        }
        self.0 = None;
    }
}

impl<Q, A> Drop for Serving<Q, A> {
    fn drop(&mut self) {
        self.0.iter().for_each(|gather| *gather.waiting.lock() = None);
    }
}

impl<Q, A> fmt::Debug for Gather<Q, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gather").finish_non_exhaustive()
    }
}

//! Work that must not be dropped halfway.

use futures_util::future::BoxFuture;

/// Runs `work` in place, and in a task of its own if the caller goes away.
pub(crate) async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    let mut guard = Guard { work: Box::pin(work), finished: false };
    let output = guard.work.as_mut().await;
    guard.finished = true;
    output
}

struct Guard<T: Send + 'static> {
    work: BoxFuture<'static, T>,
    finished: bool,
}

impl<T: Send + 'static> Drop for Guard<T> {
    fn drop(&mut self) {
        if !self.finished
            && !std::thread::panicking()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(std::mem::replace(&mut self.work, Box::pin(std::future::pending())));
        }
    }
}

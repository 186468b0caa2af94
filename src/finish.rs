//! Work that must not be dropped halfway.

use futures_util::future::BoxFuture;

/// Runs `work` in place, and in a task of its own if the caller goes away.
pub(crate) async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    struct Unfinished<T: Send + 'static>(BoxFuture<'static, T>, bool);

    impl<T: Send + 'static> Drop for Unfinished<T> {
        fn drop(&mut self) {
            if self.1
                && !std::thread::panicking()
                && let Ok(runtime) = tokio::runtime::Handle::try_current()
            {
                runtime.spawn(std::mem::replace(&mut self.0, Box::pin(std::future::pending())));
            }
        }
    }

    let mut unfinished = Unfinished(Box::pin(work), true);
    let output = unfinished.0.as_mut().await;
    unfinished.1 = false;
    output
}

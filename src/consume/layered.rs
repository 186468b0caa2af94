//! Putting layers around a handler.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

use super::handler::{BatchHandler, merge, sift};
use crate::{Delivery, Failure, Layer, Next};

/// With no layer the handler stays as it is, and pays nothing.
pub(super) fn layered(call: BatchHandler, layers: Arc<[Arc<dyn Layer>]>) -> BatchHandler {
    if layers.is_empty() {
        return call;
    }
    let call = Arc::new(call);
    Box::new(move |batch| {
        let (call, layers) = (call.clone(), layers.clone());
        let (messages, outcomes) = sift(batch.into_iter());
        Box::pin(async move {
            if messages.is_empty() {
                return Ok(outcomes);
            }
            let (deliveries, count) =
                (messages.iter().map(Delivery::from).collect(), messages.len());
            let handler = async move { call(messages.into_iter().map(Ok).collect()).await };
            let handler = AssertUnwindSafe(handler).catch_unwind().map(move |caught| {
                let handled = caught.unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)));
                handled.unwrap_or_else(|failure| vec![Err(failure); count])
            });
            let handled = Next::new(deliveries, layers, Box::pin(handler)).run().await;
            merge(outcomes, handled.results)
        })
    })
}

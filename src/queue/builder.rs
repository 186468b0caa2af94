//! The builder that `Queue::builder` returns.

use std::sync::Arc;

use sqlx::MySqlPool;

use crate::hooks::Hooks;
use crate::instance::Member;
use crate::{Config, Delivery, Error, Failure, Layer, Queue, Sending};

/// A queue's settings and [middleware](crate::guide::middleware).
///
/// Each layer and hook adds to the earlier ones. A panic in a hook is logged, and the work goes on.
#[derive(Debug)]
#[must_use = "there is no queue until `.build()` is awaited"]
pub struct QueueBuilder {
    pool: MySqlPool,
    config: Config,
    hooks: Hooks,
}

impl QueueBuilder {
    pub(crate) fn new(pool: MySqlPool) -> Self {
        Self { pool, config: Config::default(), hooks: Hooks::default() }
    }

    /// Replaces the default settings.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Wraps every handler of the queue. The first layer is the outermost.
    pub fn layer(mut self, layer: impl Layer) -> Self {
        self.hooks.layers.push(Arc::new(layer));
        self
    }

    /// Calls `hook` for each message that this queue sends, in the sender's task, to add headers or
    /// a tenant.
    pub fn on_send(mut self, hook: impl Fn(&mut Sending<'_>) + Send + Sync + 'static) -> Self {
        self.hooks.on_send.push(Box::new(hook));
        self
    }

    /// Calls `hook` for every failure, and once more when a message has become a dead letter.
    /// [`Failure::kind`] tells them apart. A postponement is no failure.
    ///
    /// The hook runs on the queue's own tasks, so it must not block.
    pub fn on_failure(
        mut self,
        hook: impl Fn(&Delivery, &Failure) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.on_failure.push(Box::new(hook));
        self
    }

    /// Opens the queue. It fails as [`Queue::new`] does, and for a setting that is out of range.
    pub async fn build(self) -> Result<Queue, Error> {
        Queue::open(self.pool, self.config, self.hooks, None).await
    }

    /// Opens it as one of several.
    pub(crate) async fn build_as(self, member: Member) -> Result<Queue, Error> {
        Queue::open(self.pool, self.config, self.hooks, Some(member)).await
    }
}

//! The builder that `Queue::send` returns.

use std::borrow::Cow;
use std::fmt;

use futures_util::future::BoxFuture;

use super::outgoing::{Options, option_methods};
use super::tx::Target;
use super::{InTransaction, Outbox, Outgoing};
use crate::{Encode, Error, Sent, Topic, telemetry};

/// One message on its way. Set any options, then `.await` it.
#[must_use = "nothing is sent until this is awaited"]
pub struct SendBuilder<'a> {
    outbox: &'a Outbox,
    target: Target<'a>,
    topic: Result<Cow<'static, str>, Error>,
    options: Options,
}

impl<'a> SendBuilder<'a> {
    pub(crate) fn new<T: Encode>(
        outbox: &'a Outbox,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        payload: &T,
    ) -> Self {
        Self {
            outbox,
            target: tx.target(),
            topic: topic.checked(),
            options: Outgoing::new(payload).options,
        }
    }

    option_methods!();
}

impl<'a> IntoFuture for SendBuilder<'a> {
    type Output = Result<Sent, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let topic = self.topic?;
            let send = async {
                let draft = self.outbox.draft(&topic, self.options)?;
                self.outbox.insert(self.target, &topic, vec![draft]).await
            };
            let mut sent =
                telemetry::sending(telemetry::producer("send", &topic), Vec::as_slice, send)
                    .await?;
            Ok(sent.pop().ok_or(sqlx::Error::RowNotFound)?)
        })
    }
}

impl fmt::Debug for SendBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendBuilder").field("topic", &self.topic).finish_non_exhaustive()
    }
}

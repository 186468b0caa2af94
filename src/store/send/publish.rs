//! Committing many callers' messages in one transaction, on a connection of the queue's.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::insert::{Address, Insert, Sent};
use crate::store::sql::{execute, fetch_and_last};
use crate::store::{Draft, Error, Result, Store};

/// Why a shared transaction did not end in a commit that we saw.
#[derive(Debug)]
pub(crate) enum Unpublished {
    /// Nothing was written.
    RolledBack,
    /// All of it was written, or none.
    Unknown(Error),
}

impl Store {
    /// Stores and commits the drafts, each at its address.
    pub(crate) async fn publish(
        &self,
        addresses: &[Address<'_>],
        drafts: &[Draft],
    ) -> Result<Vec<Sent>, Unpublished> {
        let committing = &AtomicBool::new(false);
        let work = self.publishing.run(|conn| {
            Box::pin(async move {
                let begin = "START TRANSACTION READ WRITE; SELECT @@auto_increment_increment";
                let id_step = fetch_and_last(conn, begin).await?.1;
                let address = &|index: usize| addresses[index];
                let insert = Insert { store: self, address, id_step, stores_apart: true };
                let stored = insert.all(conn, drafts).await?;
                committing.store(true, Relaxed);
                execute(conn, "/* mq:publish */ COMMIT").await.map(|_| stored)
            })
        });
        work.await.map_err(|error| match committing.load(Relaxed) && !error.refuses_commit() {
            true => Unpublished::Unknown(error),
            false => Unpublished::RolledBack,
        })
    }
}

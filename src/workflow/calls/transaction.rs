//! Steps whose writes commit with their record.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use sqlx::MySqlConnection;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::steps::finish;
use crate::consume::guarded;
use crate::records::StepKind;
use crate::send::{HandlerTx, Target};
use crate::store::workflow::Record;
use crate::workflow::Step;
use crate::workflow::execution::Execution;
use crate::{Decode, Encode, Error, Failure, InTransaction, Tx};

/// The transaction of a [`Run::transaction`](crate::workflow::Run::transaction), which the step commits.
///
/// Like a [`Tx`], pass `&mut *tx` to a query, and `&mut tx` to `send`, `start` or `signal`.
#[derive(Debug)]
pub struct StepTx(OwnedMutexGuard<Tx>);

impl StepTx {
    /// Lends it to code that wants a [`Tx`].
    pub fn as_tx(&mut self) -> &mut Tx {
        &mut self.0
    }
}

impl Deref for StepTx {
    type Target = MySqlConnection;

    fn deref(&self) -> &MySqlConnection {
        &self.0
    }
}

impl DerefMut for StepTx {
    fn deref_mut(&mut self) -> &mut MySqlConnection {
        &mut self.0
    }
}

impl InTransaction for StepTx {
    fn target(&mut self) -> Target<'_> {
        self.0.target()
    }
}

impl Execution {
    pub(crate) async fn transaction<T, F, Fut>(
        &self,
        step: Step,
        kind: StepKind,
        work: F,
    ) -> Result<T, Failure>
    where
        T: Encode + Decode,
        F: FnOnce(StepTx) -> Fut + Clone + Send,
        Fut: Future<Output = Result<T, Failure>> + Send,
    {
        let attempt = move |record, timeout| async move {
            let tx = Arc::new(Mutex::new(self.begin().await?));
            let lent = StepTx(tx.clone().lock_owned().await);
            let (record, value) = finish(record, guarded(timeout, || work(lent)).await?)?;
            let kept = || Failure::permanent("it has kept its transaction past its end");
            let tx = Arc::into_inner(tx).ok_or_else(kept)?.into_inner();
            self.commit(tx, record, String::new()).await?;
            Ok(value)
        };
        self.retry(step, kind, attempt).await
    }

    /// A transaction that commits only while the run is ours.
    pub(super) async fn begin(&self) -> Result<Tx, Error> {
        let (outbox, claim) = (&self.engine.instance.outbox, self.lock().claim.clone());
        let tx =
            Tx::begin(outbox.clone(), Some(HandlerTx::new(Some(claim), outbox.clone()))).await?;
        Ok(tx.inheriting(self.delivery.tenant.clone()))
    }

    /// Commits with a step's record, and with the statements `also`. After an error nothing was written.
    pub(super) async fn commit(
        &self,
        mut tx: Tx,
        mut record: Record,
        also: String,
    ) -> Result<(), Error> {
        let _committing = self.turn_to_commit().await;
        self.lock().number(&mut record);
        let staged = self.engine.instance.store.stage_record(&mut tx, self.id, &record).await?;
        match tx.commit_keeping_claim(staged + &also).await {
            Ok(()) => self.lock().note(&mut record),
            Err(error @ Error::TransactionLost(_)) => return Err(error),
            // Only the next delivery can tell, from the records, whether the step has happened.
            Err(error) => self.halt(error).await,
        }
        Ok(())
    }
}

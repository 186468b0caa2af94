//! Business transactions that send.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use reliable_mq::{Error, InTransaction, Outgoing, Queue, Topic};
use sqlx::MySqlConnection;
use sqlx::mysql::MySqlDatabaseError;
use tokio::time::{Instant, sleep_until, timeout};

use super::{App, deadlock};
use crate::history::{Event, Letter, Outcome, SECOND, now};
use crate::traffic::{Kind, Payload, Uid};

pub(super) const TASKS: usize = 3;
/// As a web framework does, this drops the future wherever it is.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const ORDERING_KEYS: u64 = 200;
const REUSED_KEYS: u64 = 30;
/// A burst has two messages for each of this many ordering keys, so that a settle claims the second ones briefly.
const BURST_KEYS: usize = 30;

/// Each kind, with the most messages that one transaction sends.
const MIX: [(Kind, usize); 12] = [
    (Kind::Plain, 1),
    (Kind::Plain, 500),
    (Kind::Delayed, 40),
    (Kind::Keyed, 10),
    (Kind::Ordered, 1),
    (Kind::Ordered, 10),
    (Kind::Groups, 6),
    (Kind::Once, 6),
    (Kind::Bridged, 10),
    (Kind::Reused, 10),
    (Kind::Versioned, 20),
    (Kind::Matched, 10),
];

struct Request<'a> {
    app: &'a App,
    tx: u64,
    kind: Kind,
    letters: Vec<Letter>,
    committing: bool,
    /// It goes through this queue, and not through that of its shard.
    keyspace: Option<&'a Queue>,
}

pub(super) async fn run(app: Arc<App>) {
    let mut next = Instant::now();
    while app.draining.run_until_cancelled(sleep_until(next)).await.is_some() {
        let mut request = Request::new(&app);
        let share = request.letters.len() as f64 * TASKS as f64 / app.role.rate;
        // Catches up on a second at most.
        next = next.max(Instant::now() - Duration::from_secs(1)) + Duration::from_secs_f64(share);

        let (outcome, error) = match timeout(REQUEST_TIMEOUT, request.run()).await {
            Ok(Ok(outcome)) => (outcome, None),
            Ok(Err(error @ Error::TransactionLost(_))) => (Outcome::RolledBack, number(&error)),
            Ok(Err(error)) if request.committing => (Outcome::Unknown, number(&error)),
            Ok(Err(error)) => (Outcome::RolledBack, number(&error)),
            Err(_) if request.committing => (Outcome::Unknown, None),
            Err(_) => (Outcome::RolledBack, None),
        };
        app.recorder.record(Event::Ended { tx: request.tx, outcome, error });
    }
}

pub(super) fn number(error: &Error) -> Option<u16> {
    let (Error::Database(error)
    | Error::CommitUnknown(error)
    | Error::TransactionLost(Some(error))) = error
    else {
        return None;
    };
    Some(error.as_database_error()?.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

impl<'a> Request<'a> {
    fn new(app: &'a App) -> Self {
        let mut rng = app.rng.lock().fork();
        let (kind, most) = MIX[rng.usize(..MIX.len())];
        // Or a task would rest for so long after a batch that it seemed not to recover.
        let limit = ((app.role.rate / TASKS as f64 * 2.0) as usize).max(1);
        let burst = kind == Kind::Ordered && limit > BURST_KEYS && rng.u8(..10) == 0;
        let count = if burst { 2 * BURST_KEYS } else { rng.usize(1..=most.min(limit)) };
        let letters = (0..count).map(|n| Letter {
            uid: app.number(),
            key: match kind {
                _ if burst => Some((n % BURST_KEYS) as u64),
                Kind::Ordered | Kind::Bridged => Some(rng.u64(..ORDERING_KEYS)),
                // Few, so that runs form.
                Kind::Matched => Some(rng.u64(..8)),
                Kind::Reused => Some(rng.u64(..REUSED_KEYS)),
                // Every producer draws from the keys of the present second.
                Kind::Keyed => Some((now() / SECOND) as u64 * 1000 + rng.u64(..100)),
                _ => None,
            },
            due: (kind == Kind::Delayed).then(|| now() + rng.i64(0..3 * SECOND)),
        });
        let letters = letters.collect();
        // A send through the whole keyspace is not told of a duplicate, which the checker must be.
        let keyspace = app.keyspace.as_ref().filter(|_| !kind.is_deduplicated() && rng.bool());
        Self { app, tx: app.number(), kind, letters, committing: false, keyspace }
    }

    async fn run(&mut self) -> Result<Outcome, Error> {
        let Self { app, tx, kind, .. } = *self;
        app.recorder.record(Event::Sending { tx, kind, letters: self.letters.clone() });
        let commit = !app.one_in(10);
        if self.keyspace.is_none() && app.one_in(3) {
            let mut tx = app.pool.begin().await?;
            self.write_ledger(&mut tx).await?;
            self.send(&mut tx).await?;
            self.committing = commit;
            if commit { tx.commit().await? } else { tx.rollback().await? }
        } else {
            let mut tx = self.keyspace.unwrap_or(&app.queue).begin().await?;
            self.write_ledger(&mut tx).await?;
            self.send(&mut tx).await?;
            self.committing = commit;
            if commit { tx.commit().await? } else { tx.rollback().await? }
        }
        Ok(if commit { Outcome::Committed } else { Outcome::RolledBack })
    }

    async fn write_ledger(&self, conn: &mut MySqlConnection) -> sqlx::Result<()> {
        let insert = sqlx::query("INSERT INTO ledger (tx, customer) VALUES (?, ?)");
        insert.bind(self.tx).bind(self.app.role.customer).execute(&mut *conn).await?;
        if self.keyspace.is_none() && self.app.one_in(50) {
            deadlock::swallow(self.app, conn).await;
        }
        Ok(())
    }

    async fn send(&self, tx: &mut impl InTransaction) -> Result<(), Error> {
        let messages: Vec<_> = self.letters.iter().map(|letter| self.outgoing(letter)).collect();
        let topic = Topic::parse(self.kind.sent_to().name())?;
        let sent = self.keyspace.unwrap_or(&self.app.queue).send_all(tx, &topic, messages).await?;
        let duplicates = self.letters.iter().zip(sent).filter(|(_, sent)| sent.duplicate);
        let uids: Vec<Uid> = duplicates.map(|(letter, _)| letter.uid).collect();
        if !uids.is_empty() {
            self.app.recorder.record(Event::Duplicates { tx: self.tx, uids });
        }
        Ok(())
    }

    fn outgoing(&self, letter: &Letter) -> Outgoing<Payload> {
        let mut message = Outgoing::new(&Payload::new(self.kind, letter.uid));
        if let Some(customer) = self.app.role.customer {
            message = message.shard_key(customer.to_string());
        }
        let micros = |time: i64| Duration::from_micros(time.max(0).cast_unsigned());
        match (letter.key, letter.due) {
            (Some(key), _) if self.kind.is_deduplicated() => message.dedup_key(key.to_string()),
            (Some(key), _) => message.ordering_key(key.to_string()),
            (_, Some(due)) if due % 2 == 0 => message.at(UNIX_EPOCH + micros(due)),
            (_, Some(due)) => message.delay(micros(due - now())),
            _ => message,
        }
    }
}

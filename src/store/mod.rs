//! Every SQL statement, and the connections that run them.
//!
//! Our own transactions are READ COMMITTED. They take rows with `SKIP LOCKED` and then write them
//! by primary key, so they never wait for an application's transaction.

mod admin;
mod amend;
#[cfg(feature = "rabbitmq")]
mod bridge;
mod brief;
mod claim;
mod connections;
mod dedup;
mod draft;
mod error;
mod expiry;
mod failures;
mod flow;
mod groups;
mod handover;
mod insert;
mod instances;
mod lane;
mod lease;
mod line_up;
mod order;
mod payloads;
mod pins;
mod problems;
mod purge;
mod rate;
mod rewrite;
mod route;
mod rows;
mod scan;
#[cfg(feature = "cron")]
mod schedulers;
#[cfg(feature = "cron")]
mod schedules;
mod schema;
mod server;
mod settle;
mod spares;
mod sql;
mod stretches;
mod take;
#[cfg(feature = "testing")]
pub(crate) mod testing;
mod writers;

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::MySqlPool;

pub(crate) use admin::{Action, Audit, Catalog, Found, LaneStats, Obstacle, Order, Walk};
pub use amend::{Amended, Which};
#[cfg(feature = "rabbitmq")]
pub(crate) use bridge::{ActiveFeed, FeedRow, FeedWrites, Received};
#[cfg(feature = "rabbitmq")]
pub(crate) use bridge::{
    ForwardPlan, Forwarded, IncomingReceipt, JourneyId, OwedReceipt, ReceiptRequest, State,
    TopicGroup,
};
pub(crate) use brief::LEAST_ROWS as BRIEF_CLAIM_ROWS;
pub(crate) use claim::{Claimant, Claimed, Offer};
pub(crate) use draft::{Draft, Due};
pub(crate) use error::{Error, Result};
pub(crate) use expiry::EXPIRED;
pub(crate) use flow::Limits;
pub(crate) use groups::{GroupId, GroupRef, Standing};
pub(crate) use insert::Guard;
pub(crate) use instances::{Heartbeat, Stray, Tally};
pub(crate) use lane::{Kind, Lane, Position};
pub(crate) use lease::{Lease, Settles};
pub(crate) use order::Key;
pub(crate) use rate::Started;
pub(crate) use rewrite::{Next, Rewrite};
pub(crate) use route::Routed;
pub(crate) use rows::{Content, Counts, Row, RowId, Terms};
#[cfg(feature = "cron")]
pub(crate) use schedulers::{Peer, Rank, Ranks};
#[cfg(feature = "cron")]
pub(crate) use schedules::{Firing, Lookup, Schedule};
pub use schema::{INIT_SQL, migrate};
pub(crate) use settle::{Change, Fence, Settled};
pub(crate) use spares::Spares;
pub(crate) use take::{Progress, Window};
pub(crate) use writers::Rivals;

use connections::Connections;
use server::Server;

/// Shared by claims, settles, the scan and upkeep. The heartbeat has one more to itself.
const WORK_CONNECTIONS: usize = 5;
const ADMIN_CONNECTIONS: usize = 2;
const ADMIN_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Store {
    /// Random, so that each start of a process is a new instance.
    pub(crate) instance: u64,
    pool: MySqlPool,
    server: Server,
    work: Connections,
    heartbeat: Connections,
    /// Apart, so that a slow search holds up no message and counts as no outage.
    admin: Connections,
    /// Until then, the pool may hold connections to a former primary.
    doubt_until: Mutex<Instant>,
    pressure: spares::Pressure,
}

/// 62 random bits. Other languages' drivers are happier below 2^63.
pub(crate) fn random_id() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1 & (u64::MAX >> 2)
}

impl Store {
    /// Refuses a server or schema on which a promise would not hold.
    pub(crate) async fn open(
        pool: MySqlPool,
        stuck_timeout: Duration,
    ) -> Result<Self, crate::Error> {
        let server = schema::check(&pool).await?;
        let work = Connections::new(&pool, &server, stuck_timeout, WORK_CONNECTIONS);
        let heartbeat = work.sibling((stuck_timeout / 3).max(Duration::from_secs(1)));
        let admin = Connections::new(&pool, &server, ADMIN_PATIENCE, ADMIN_CONNECTIONS);
        let store = Self {
            instance: random_id(),
            admin,
            pool,
            server,
            work,
            heartbeat,
            doubt_until: Mutex::new(Instant::now()),
            pressure: Default::default(),
        };
        store.check_one_writer().await?;
        Ok(store)
    }

    /// Goes up each time this instance loses the database.
    pub(crate) fn outages(&self) -> u64 {
        self.work.outages()
    }

    /// The largest payload that fits in one of the server's packets.
    pub(crate) fn max_payload_bytes(&self) -> usize {
        self.server.statement_bytes()
    }

    pub(crate) async fn ping(&self, deadline: Duration) -> Result<()> {
        let ping = self.work.run(|conn| Box::pin(sql::execute(conn, "DO 0")));
        error::within(deadline, ping).await.map(drop)
    }

    /// Closes the connections that are not in use. Later calls open new ones.
    pub(crate) async fn disconnect(&self) {
        tokio::join!(self.work.close_idle(), self.admin.close_idle());
    }
}

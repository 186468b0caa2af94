//! What the messages that are sent in a handler's transaction inherit from the handled one.
//!
//! A send may be given only the transaction's connection, as in `&mut *tx`. So the values are found by
//! the address of that connection, which stays in one place for as long as it is listed here.

use std::sync::LazyLock;

use dashmap::DashMap;
use sqlx::MySqlConnection;

use crate::store::Draft;

static BY_CONNECTION: LazyLock<DashMap<usize, Inherited>> = LazyLock::new(DashMap::new);

#[derive(Debug)]
pub(super) struct Inherited {
    pub(super) tenant: Option<Vec<u8>>,
    pub(super) shard_key: Option<Vec<u8>>,
}

/// Must be dropped before its connection is moved or freed.
#[derive(Debug)]
pub(super) struct Listing(usize);

fn address(conn: &MySqlConnection) -> usize {
    std::ptr::from_ref(conn).addr()
}

impl Inherited {
    pub(super) fn list(self, conn: &MySqlConnection) -> Option<Listing> {
        (self.tenant.is_some() || self.shard_key.is_some()).then(|| {
            BY_CONNECTION.insert(address(conn), self);
            Listing(address(conn))
        })
    }

    /// Fills in what the drafts do not name themselves.
    pub(super) fn apply(conn: &MySqlConnection, drafts: &mut [Draft]) {
        let Some(inherited) = BY_CONNECTION.get(&address(conn)) else { return };
        for Draft { content, .. } in drafts {
            content.tenant = content.tenant.take().or_else(|| inherited.tenant.clone());
            content.shard_key = content.shard_key.take().or_else(|| inherited.shard_key.clone());
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        BY_CONNECTION.remove(&self.0);
    }
}

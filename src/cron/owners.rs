//! Which of several databases has each schedule, so that none ticks once for each by accident.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::Error;

/// By schedule: the database's name, and the shutdown of its queue.
#[derive(Debug, Default)]
pub(crate) struct Owners(Mutex<HashMap<String, (String, CancellationToken)>>);

impl Owners {
    /// Fails if the running queue of another database has the schedule.
    pub(super) fn take(
        &self,
        schedule: &str,
        database: &str,
        shutdown: &CancellationToken,
    ) -> Result<(), Error> {
        let mut owners = self.0.lock();
        owners.retain(|_, (_, shutdown)| !shutdown.is_cancelled());
        if let Some((owner, _)) = owners.get(schedule).filter(|(owner, _)| owner != database) {
            return Err(Error::invalid(format!(
                "the schedule {schedule:?} would tick in both {owner:?} and {database:?}: register it in \
                one database only, or ask for a tick in each with `on_each_shard`"
            )));
        }
        owners.insert(schedule.into(), (database.into(), shutdown.clone()));
        Ok(())
    }

    pub(super) fn release(&self, schedule: &str, database: &str) {
        self.0.lock().retain(|name, (owner, _)| name != schedule || owner != database);
    }
}

//! Taking one step of a walk.

use super::walk::{Found, Order, Walk};
use crate::store::{Result, Store};

impl Store {
    /// Returns up to `wanted` more matches, and perhaps none.
    pub(crate) async fn step(&self, walk: &mut Walk, wanted: usize) -> Result<Vec<Found>> {
        let seen = match walk.order {
            Order::LatestEnding => self.next_by_ending(walk, wanted).await?,
            Order::LowestId | Order::HighestId => self.next_by_id(walk, wanted).await?,
        };
        walk.finished = seen.len() < walk.stride;
        let mut matches = Vec::new();
        for (place, found) in seen {
            if found.is_some() && matches.len() == wanted {
                walk.finished = false;
                break;
            }
            walk.cursor = Some(place);
            matches.extend(found);
        }
        if matches.len() < wanted {
            walk.stride *= 4;
        }
        Ok(matches)
    }
}

//! Filling a batch with the messages that wait for its ordering keys, and settling each such run as one.

use super::buffer::Buffered;
use super::claimed::Claim;
use super::consumer::Consumer;
use super::plan::Plan;
use super::rules::policy::CRASHES_TO_SUSPECT;
use super::unsettled::Unsettled;
use crate::send::RunPosition;
use crate::store::{Head, Position, Window};
use crate::wake::BATCH_BYTES;

/// What one statement can still lock and read in good time.
const MOST_FOLLOWERS: usize = 10_000;

/// A message that has failed or crashed before runs without followers, so that the one at fault is found.
fn head(Buffered { claim, row, .. }: &Buffered) -> Option<Head> {
    let sound = row.counts.retries == 0 && row.counts.crashes < CRASHES_TO_SUSPECT;
    // An operator can limit a single tenant, and only a claim from a lane checks that.
    let limited = row.counted || row.start_within.is_some();
    let key = row.content.ordering_key.clone().filter(|_| sound && !limited)?;
    Some(Head { fence: claim.fence, key, tenant: row.content.tenant.clone() })
}

/// Puts behind each ordered message of the batch those that are next in line for its key.
pub(super) async fn extend(
    consumer: &Consumer,
    plan: &Plan,
    batch: Vec<Buffered>,
) -> Vec<Buffered> {
    let (subscription, heads) =
        (&consumer.subscription, Vec::from_iter(batch.iter().filter_map(head)));
    let rows = plan.batch_size.saturating_sub(batch.len()).min(MOST_FOLLOWERS);
    let token = batch.first().and_then(|first| first.claim.batch.token.as_ref());
    let Some(by) = token.map(|token| consumer.claimant(plan, token)) else { return batch };
    // Only a claim from a lane checks a limit.
    if heads.is_empty() || rows == 0 || by.settings.limits != Default::default() {
        return batch;
    }
    let window = Window { from: Position::HEAD, rows, bytes: BATCH_BYTES, crowded: false };
    let claim = subscription.instance.store.extend_runs(&heads, (window, CRASHES_TO_SUSPECT), &by);
    let runner =
        || subscription.instance.monitor.runner("claim of runs", subscription.group.to_string());
    // After an error the heads run alone. They may have followers all the same, whom their settles find.
    let runs = subscription.run_claims.get_or_init(runner).record(claim).await.ok();
    let (unknown, mut runs) = (runs.is_none(), runs.into_iter().flatten());

    let mut extended = Vec::new();
    for first in batch {
        let leads = head(&first).is_some();
        let followers = leads.then(|| runs.next()).flatten().unwrap_or_default();
        let (in_run, count) = (leads && (unknown || !followers.is_empty()), 1 + followers.len());
        // The database's clock when the head was claimed.
        let then = first.row.execute_at.max(first.row.created_at).plus(first.lag);
        let (batch, claimed_at) = (first.claim.batch.clone(), first.claimed_at);
        let followers = followers.into_iter().map(|row| Buffered {
            claim: batch.claim(&row),
            lag: then.since(row.execute_at.max(row.created_at)),
            _spent: consumer.shared.ahead.spend(0),
            deadline: None,
            permit: None,
            claimed_at,
            row,
        });
        for (mut message, position) in
            [first].into_iter().chain(followers).zip(RunPosition::all(count))
        {
            message.claim.position = in_run.then_some(position);
            extended.push(message);
        }
    }
    extended
}

/// Takes the outcomes of a batch in their order, and gives one for each run: that of its first
/// message to fail, or else of its last.
#[derive(Default)]
pub(super) struct Fold {
    succeeded: Vec<Claim>,
}

impl Fold {
    /// Takes a message that has succeeded. Gives it back if it needs a settle of its own.
    pub(super) fn succeeded(&mut self, claim: Claim) -> Option<Claim> {
        if claim.position.as_ref().is_none_or(RunPosition::is_end) {
            return Some(claim);
        }
        self.succeeded.push(claim);
        None
    }

    pub(super) fn end(&mut self, unsettled: Unsettled) -> Unsettled {
        let Some(position) = &unsettled.claim.position else { return unsettled };
        position.end_here();
        unsettled.after(std::mem::take(&mut self.succeeded))
    }
}

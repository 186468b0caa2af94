//! What each consumer has reported of one message. Several can get it, as on a fanout.

use serde::{Deserialize, Serialize};

use crate::store::sql::join;
use crate::time::Micros;

/// Bounds a journey's row, whatever consumers send.
const MOST_KEPT: usize = 32;

/// What a receipt quotes. The token keeps it from fitting another group or database, or a reused id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct JourneyId {
    pub(crate) id: u64,
    pub(crate) token: u64,
}

/// A receipt that has come in.
#[derive(Clone, Debug)]
pub(crate) struct IncomingReceipt {
    pub(crate) journey: JourneyId,
    pub(crate) resend: u32,
    pub(crate) consumer: Option<String>,
    /// `None` if the message is done.
    pub(crate) death: Option<String>,
    pub(crate) at: Option<Micros>,
}

/// Every failure that is still open, and the consumers that are known to be done.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Outcomes(Vec<Outcome>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Outcome {
    /// `None` for the broker, and for a consumer that gives no name.
    consumer: Option<String>,
    resend: u32,
    /// `None` if it is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    death: Option<String>,
}

impl Outcomes {
    /// `resend` is the journey's number. A death under a lower one is stale.
    pub(super) fn add(&mut self, receipt: &IncomingReceipt, resend: u32) {
        let IncomingReceipt { consumer, death, .. } = receipt.clone();
        let new = Outcome { consumer, resend: receipt.resend, death };
        let same_consumer = |old: &Outcome| old.consumer.is_some() && old.consumer == new.consumer;
        let settled =
            self.0.iter().any(|old| *old == new || (same_consumer(old) && old.death.is_none()));
        if new.death.is_some() && (new.resend < resend || settled) {
            return;
        }
        // Under the same number, a success may be another consumer's than the failure with no name.
        let superseded = |old: &Outcome| old.consumer.is_none() && old.resend < new.resend;
        self.0.retain(|old| !same_consumer(old) && !superseded(old));
        if new.consumer.is_some() || new.death.is_some() {
            self.0.push(new);
        }
        if self.0.len() > MOST_KEPT {
            self.0.remove(self.0.iter().position(|old| old.death.is_none()).unwrap_or(0));
        }
    }

    /// No consumer has given up, nor has yet to answer a resend after it did.
    pub(super) fn are_all_done(&self) -> bool {
        self.0.iter().all(|outcome| outcome.death.is_none())
    }

    /// The consumers that gave up under this resend number or a later one, each with its reason.
    fn deaths(&self, resend: u32) -> impl Iterator<Item = (Option<&str>, &str)> {
        let current = self.0.iter().filter(move |outcome| outcome.resend >= resend);
        current.filter_map(|outcome| Some((outcome.consumer.as_deref(), outcome.death.as_deref()?)))
    }

    pub(super) fn latest_death(&self, resend: u32) -> Option<&str> {
        self.deaths(resend).last().map(|(_, reason)| reason)
    }

    /// All those deaths as one text, or `None` if there is none.
    pub(super) fn summary(&self, resend: u32) -> Option<String> {
        let tell = |(consumer, reason): (Option<&str>, &str)| match consumer {
            Some(consumer) => format!("{reason} (consumer {consumer})"),
            None => reason.to_owned(),
        };
        self.latest_death(resend).map(|_| join(self.deaths(resend).map(tell), "; "))
    }

    /// A collector in another database can raise the number too.
    pub(super) fn next_resend(&self, resend: u32) -> u32 {
        self.0.iter().map(|outcome| outcome.resend).fold(resend, u32::max).saturating_add(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receipt(consumer: Option<usize>, resend: u32, dead: bool) -> IncomingReceipt {
        let (journey, consumer) =
            (JourneyId { id: 1, token: 1 }, consumer.map(|it| it.to_string()));
        IncomingReceipt { journey, resend, consumer, death: dead.then(|| "no".into()), at: None }
    }

    #[test]
    fn in_any_order_all_are_done_only_if_each_that_gave_up_is_known_to_be_done() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let any = |_| (rng.choice([None, Some(0), Some(1), Some(2)]).unwrap(), rng.bool());
            let reports: Vec<(Option<usize>, bool)> = (0..5).map(any).collect();
            let mut outcomes = Outcomes::default();
            reports.iter().for_each(|(who, dead)| outcomes.add(&receipt(*who, 0, *dead), 0));
            let mended = |(who, dead): &(Option<usize>, bool)| {
                !dead || (who.is_some() && reports.contains(&(*who, false)))
            };
            assert_eq!(outcomes.are_all_done(), reports.iter().all(mended), "{reports:?}");
        }
    }

    #[test]
    fn a_crowd_of_successes_does_not_push_out_a_failure() {
        let mut outcomes = Outcomes::default();
        (0..1000).for_each(|who| outcomes.add(&receipt(Some(who), 0, who == 0), 0));
        assert_eq!(
            (outcomes.0.len(), outcomes.summary(0).unwrap()),
            (MOST_KEPT, "no (consumer 0)".into())
        );
    }
}

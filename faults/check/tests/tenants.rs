//! Tenants' limits and fairness.

use super::*;

impl Story {
    /// From the 100th second on, one message of 5 ms after another.
    fn flood(self, group: TenantGroup, count: usize, every_ms: Time) -> Self {
        let starts = (0..count as Time).map(|n| 100_000 + n * every_ms);
        starts.fold(self, |story, at| story.tenant_run(group, FLOODER, 0, at..at + 5))
    }
}

#[test]
fn a_tenant_keeps_within_its_concurrency_and_its_rate() {
    let at_once = |tenants: &[&str]| {
        let run = |story: Story, name: &&str| story.tenant_run(Limited, name, 0, 100_000..101_000);
        tenants.iter().fold(Story::new(), run)
    };
    at_once(&["a", "a", "b"]).shows(&[]);
    at_once(&["a"; 3]).shows(&[TenantLimitExceeded]);
    at_once(&["a"; 3]).fault(Fault::FreezeInstance, Some(1), 100, 101).shows(&[]);
    at_once(&["a"; 3]).fault(Fault::KillInstance, Some(2), 99, 101).shows(&[TenantLimitExceeded]);

    Story::new().flood(Limited, RATE, 10).shows(&[]);
    Story::new().flood(Limited, RATE * 2, 25).shows(&[]);
    Story::new().flood(Limited, RATE + 1, 10).shows(&[TenantLimitExceeded]);
    let stepped = |starts, at| {
        Story::new().flood(Limited, starts, 10).fault(Fault::StepClock, None, at - 1, at)
    };
    stepped(RATE * 2, 100).shows(&[]);
    stepped(RATE * 2 + 1, 100).shows(&[TenantLimitExceeded]);
    stepped(RATE + 1, 90).shows(&[TenantLimitExceeded]);
}

#[test]
fn a_small_tenant_does_not_wait_for_a_flood() {
    let sent = Story::new().flood(Shared, 300, 30).at(100, Event::SmallTenantSent { uid: 1 });
    let sent = sent.tenant_run(Limited, "small", 1, 100_100..100_200);
    let served = |at| sent.clone().tenant_run(Shared, "small", 1, at..at + 5);
    served(100_100).shows(&[]);
    served(109_000).shows(&[TenantStarved]);
    served(109_000).fault(Fault::KillInstance, Some(2), 100, 101).shows(&[]);
    sent.shows(&[Lost]);
}

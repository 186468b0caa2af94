//! Stalls, recovery, and the end of a run.

use super::*;

#[test]
fn a_group_stalls_only_if_a_fault_or_a_starved_machine_explains_it() {
    let waited = |messages, until| {
        let wait =
            |story: Story, uid| story.send(30, uid, Kind::Plain).run(until, 1, Group::Plain, uid);
        (1..=messages).fold(Story::new(), wait)
    };
    let stalled = waited(3, 40).busy(30..40);
    waited(3, 33).busy(30..40).shows(&[]);
    waited(1, 40).busy(30..40).shows(&[]);
    waited(3, 40).shows(&[]);
    stalled.clone().fault(Fault::FreezeInstance, Some(2), 32, 33).shows(&[]);
    stalled.clone().fault(Fault::KillServer, None, 20, 25).shows(&[]);

    stalled.clone().shows(&[Stall]);
    stalled.clone().fault(Fault::KillServer, None, 5, 10).shows(&[Stall]);
    stalled.clone().fault(Fault::KillServer, None, 36, 38).shows(&[Stall]);
    stalled.fault(Fault::KillBroker, None, 29, 41).shows(&[Stall]);
}

#[test]
fn a_producer_waits_only_if_a_fault_or_a_starved_machine_explains_it() {
    let waited = |until| {
        Story::new()
            .at(30, Event::Sending { tx: 1, kind: Kind::Plain, letters: vec![letter(1)] })
            .at(until, Event::Ended { tx: 1, outcome: Outcome::RolledBack, error: None })
    };
    let stalled = waited(34).busy(30..35);
    waited(32).busy(30..35).shows(&[]);
    waited(34).shows(&[]);
    stalled.clone().fault(Fault::ExhaustPool, Some(1), 30, 34).shows(&[]);

    stalled.clone().shows(&[Stall]);
    stalled.fault(Fault::ExhaustPool, Some(2), 30, 34).shows(&[Stall]);
}

#[test]
fn long_transactions_must_run() {
    let mut without = Story::new();
    without.0.retain(|record| !matches!(record.2, Event::Touched { cancelled: true }));
    without.shows(&[Vacuous]);
}

#[test]
fn a_new_key_never_waits_for_a_long_transaction() {
    Story::new().at(5, Event::NewKeyBlocked { error: 1205 }).shows(&[LockError]);
}

#[test]
fn a_run_must_drain_and_end() {
    Story::new().left(900, 1).shows(&[Undrained]);
    Story::new().at(999, Event::LeftOpen { description: "a sender".into() }).shows(&[Undrained]);
    Story::new().at(999, Event::HeldKeys { keys: 1 }).shows(&[Undrained]);
    Story::new().at(5, Event::Died { process: 1, how: "a panic".into() }).shows(&[InstanceDied]);
    Story(Story::new().0[1..].to_vec()).shows(&[Vacuous]);
    Story(Story::new().0[..1].to_vec()).shows(&[Vacuous]);
    Story::new()
        .attempt(1010, Kind::Plain, vec![letter(1)], Outcome::RolledBack, false)
        .shows(&[TickLostOrDoubled]);
}

#[test]
fn work_resumes_within_five_seconds_of_a_failover() {
    let resumed = |handled| {
        Story::new().at(10, Event::Writable).send(11, 1, Kind::Plain).run(
            handled,
            1,
            Group::Plain,
            1,
        )
    };
    resumed(15).shows(&[]);
    resumed(16).shows(&[SlowFailover]);
}

#[test]
fn a_soak_must_stay_flat() {
    let soak = |values: &[u64]| {
        let measured =
            |story: Story, &value| story.at(5, Event::Measured { gauge: "rows".into(), value });
        values.iter().fold(Story::new().at(1000, Event::Over { soak: true }), measured)
    };
    soak(&[10, 50, 100, 90, 105, 95]).shows(&[]);
    soak(&[10, 20, 30, 40, 50, 60]).shows(&[Growth]);
    soak(&[]).shows(&[Vacuous]);
}

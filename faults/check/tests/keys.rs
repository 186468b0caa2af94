//! Deduplication keys and ordering keys.

use super::*;

#[test]
fn a_key_has_exactly_one_message() {
    let turned_away = |story: Story| story.at(3, Event::Duplicates { tx: 2, uids: vec![2] });
    let twice =
        Story::new().send(1, 1, Kind::Keyed).run(4, 1, Group::Keyed, 1).send(2, 2, Kind::Keyed);
    turned_away(twice.clone()).shows(&[]);

    turned_away(twice.clone()).run(4, 1, Group::Keyed, 2).shows(&[Phantom]);
    twice.run(4, 1, Group::Keyed, 2).shows(&[BrokenKey]);
    turned_away(Story::new().send(2, 2, Kind::Keyed)).shows(&[BrokenKey]);
}

#[test]
fn a_key_runs_in_order_and_one_at_a_time() {
    let once =
        |story: Story| story.run(10, 2, Group::OrderedOnce, 1).run(12, 2, Group::OrderedOnce, 2);
    let plain = |story: &Story, a, b| {
        story.clone().run(a, 1, Group::Ordered, 1).run(b, 2, Group::Ordered, 2)
    };
    let apart = once(Story::new().send(1, 1, Kind::Ordered).send(2, 2, Kind::Ordered));
    let together = once(Story::new().attempt(
        1,
        Kind::Ordered,
        vec![letter(1), letter(2)],
        Outcome::Committed,
        true,
    ));
    for sent in [apart, together] {
        plain(&sent, 10, 12).effects(Group::OrderedOnce, &[2, 1]).shows(&[OutOfOrder]);
        let sent = sent.effects(Group::OrderedOnce, &[1, 2]);
        plain(&sent, 10, 12).shows(&[]);
        plain(&sent, 12, 10).shows(&[OutOfOrder]);
        plain(&sent, 10, 10).shows(&[OutOfOrder]);
        plain(&sent, 10, 10).fault(Fault::FreezeInstance, Some(1), 10, 11).shows(&[]);
        for fault in [Fault::Partition, Fault::BlockThreads, Fault::StepClock] {
            let process = (fault != Fault::StepClock).then_some(1);
            plain(&sent, 10, 10).fault(fault, process, 9, 11).shows(&[OutOfOrder]);
        }
    }
    let racing = once(Story::new().send(1, 1, Kind::Ordered).send(1, 2, Kind::Ordered));
    plain(&racing, 12, 10).effects(Group::OrderedOnce, &[2, 1]).shows(&[]);
}

#[test]
fn the_bridge_keeps_the_order_of_a_key_and_delivers_a_reused_one() {
    let sent = Story::new().send(1, 1, Kind::Bridged).send(2, 2, Kind::Bridged);
    let ran = |a, b| sent.clone().run(a, 1, Group::Arrived, 1).run(b, 2, Group::Arrived, 2);
    ran(10, 12).effects(Group::Arrived, &[1, 2]).shows(&[]);
    ran(10, 12).effects(Group::Arrived, &[2, 1]).shows(&[OutOfOrder]);
    ran(12, 10).effects(Group::Arrived, &[1, 2]).shows(&[OutOfOrder]);

    let first = Story::new().send(1, 1, Kind::Reused).run(2, 1, Group::Reused, 1);
    let again = first.effects(Group::Reused, &[1]).send(9, 2, Kind::Reused);
    again.clone().run(10, 1, Group::Reused, 2).effects(Group::Reused, &[2]).shows(&[]);
    again.clone().at(9, Event::Duplicates { tx: 2, uids: vec![2] }).shows(&[]);
    again.shows(&[Lost]);
}

#[test]
fn a_producer_sees_a_lock_error_only_in_a_race_for_a_key() {
    let deadlocked = |kind| {
        let story = Story::new().attempt(1, kind, vec![letter(1)], Outcome::RolledBack, false);
        story.at(2, Event::Ended { tx: 1, outcome: Outcome::RolledBack, error: Some(1213) })
    };
    deadlocked(Kind::Keyed).shows(&[]);
    deadlocked(Kind::Plain).shows(&[LockError]);
}

#[test]
fn a_key_loses_no_send_that_it_promises_a_run() {
    use crate::traffic::KeyRule::{self, *};
    let sent = |rule, outcome| {
        let event =
            Event::KeySent { rule, key: "k".into(), uid: 1, outcome, committing: 5 * SECOND };
        Story::new().at(6, event)
    };
    let ran_in = |story: Story, group: &str, second, uid| {
        story.at(second, Event::KeyRan { group: group.into(), key: "k".into(), uid })
    };
    let ran = |story, second, uid| {
        KeyRule::GROUPS.iter().fold(story, |story, group| ran_in(story, group, second, uid))
    };
    for rule in KeyRule::ALL {
        let committed = || sent(rule, Outcome::Committed);
        ran(committed(), 7, 2).shows(&[]);
        committed().shows(&[Lost]);
        ran_in(committed(), KeyRule::GROUPS[0], 7, 1).shows(&[Lost]);
        ran(committed(), 4, 2).shows(if matches!(rule, Debounced | UntilStarted) {
            &[Lost]
        } else {
            &[]
        });
        ran(ran(committed(), 7, 1), 8, 2).shows(if rule == UntilPurged {
            &[BrokenKey]
        } else {
            &[]
        });
        sent(rule, Outcome::Unknown).shows(&[]);
        ran(sent(rule, Outcome::RolledBack), 7, 1).shows(&[Phantom]);
    }
}

#[test]
fn a_pattern_misses_nothing_and_its_runs_commit_in_order() {
    let sent = Story::new().send(1, 1, Kind::Matched).send(2, 2, Kind::Matched);
    let both = |story: Story, group| story.run(3, 1, group, 1).run(5, 1, group, 2);
    let others = both(both(sent, Group::BesidePatterns), Group::Runs);
    let all = both(others.clone(), Group::Pattern);
    all.clone().effects(Group::Runs, &[1, 2]).shows(&[]);
    all.effects(Group::Runs, &[2, 1]).shows(&[OutOfOrder]);
    others.run(3, 1, Group::Pattern, 1).effects(Group::Runs, &[1, 2]).shows(&[Lost]);
}

//! Lost, unsent, doubled and early messages.

use super::*;

#[test]
fn a_committed_message_must_be_handled_dead_or_closed_in_every_group() {
    let sent = Story::new().send(1, 1, Kind::Plain);
    let closing = sent.clone().at(2, Event::Closing { group: Group::Plain, uid: 1 });
    sent.clone().run(2, 1, Group::Plain, 1).shows(&[]);
    sent.clone().left(1, 3).shows(&[]);
    closing.clone().shows(&[]);

    sent.clone().shows(&[Lost]);
    sent.clone().try_run(2, 1, (Group::Plain, 1), 0, Ending::Failed).shows(&[Lost]);
    sent.left(1, 4).shows(&[Lost]);
    closing.at(3, Event::NotClosed { group: Group::Plain, uid: 1 }).shows(&[Lost]);
    Story::new().send(1, 1, Kind::Groups).run(2, 1, Group::First, 1).shows(&[Lost]);
    Story::new().attempt(1, Kind::Plain, vec![letter(1)], Outcome::Unknown, true).shows(&[Lost]);
}

#[test]
fn only_what_committed_is_delivered_and_producers_are_told_the_truth() {
    let attempt =
        |outcome, stored| Story::new().attempt(1, Kind::Plain, vec![letter(1)], outcome, stored);
    attempt(Outcome::RolledBack, false).shows(&[]);
    attempt(Outcome::Unknown, true).run(2, 1, Group::Plain, 1).shows(&[]);

    attempt(Outcome::RolledBack, false).run(2, 1, Group::Plain, 1).shows(&[Phantom]);
    attempt(Outcome::Unknown, false).run(2, 1, Group::Plain, 1).shows(&[Phantom]);
    attempt(Outcome::Committed, false).shows(&[FalseOutcome]);
    attempt(Outcome::RolledBack, true).run(2, 1, Group::Plain, 1).shows(&[FalseOutcome]);
    Story::new().run(2, 1, Group::Keyed, 900).shows(&[Phantom]);
}

#[test]
fn an_effect_happens_once() {
    let sent = Story::new().send(1, 1, Kind::Once);
    let ran = sent.clone().run(2, 1, Group::Once, 1);
    ran.clone().effects(Group::Once, &[1]).shows(&[]);
    sent.try_run(2, 1, (Group::Once, 1), 0, Ending::Failed).effects(Group::Once, &[1]).shows(&[]);

    ran.clone().shows(&[EffectMissing]);
    ran.clone().effects(Group::Once, &[1, 1]).shows(&[EffectDoubled]);
    let killed = ran.effects(Group::Once, &[1]).fault(Fault::KillInstance, Some(1), 3, 3);
    killed.try_run(9, 2, (Group::Once, 1), 0, Ending::Failed).shows(&[UnexplainedDuplicate]);
}

#[test]
fn nothing_is_early() {
    let due = Letter { due: Some(5 * SECOND), ..letter(1) };
    let sent = Story::new().attempt(1, Kind::Delayed, vec![due], Outcome::Committed, true);
    sent.clone().run(5, 1, Group::Delayed, 1).shows(&[]);
    sent.run(4, 1, Group::Delayed, 1).shows(&[Early]);
}

#[test]
fn a_step_of_the_clock_excuses_no_more_earliness_than_its_size() {
    let due = Letter { due: Some(40 * SECOND), ..letter(1) };
    let sent = Story::new().attempt(10, Kind::Delayed, vec![due], Outcome::Committed, true);
    let stepped = |from, to| sent.clone().fault(Fault::StepClock, None, from, to);
    stepped(20, 30).run(28, 1, Group::Delayed, 1).shows(&[]);
    stepped(20, 30).run(27, 1, Group::Delayed, 1).shows(&[Early]);
    stepped(2, 5).run(28, 1, Group::Delayed, 1).shows(&[Early]);
}

#[test]
fn a_new_shape_neither_dies_nor_uses_a_retry_while_the_new_version_is_there() {
    let group = Group::Versioned;
    let sent = |uid| Story::new().by(0, 5, Event::NewVersion).send(10, uid, Kind::Versioned);
    let retried = |uid| sent(uid).try_run(20, 6, (group, uid), 1, Ending::Ok);
    let died = |uid| {
        let dead = Event::Left { group: Some(group), uid, status: 3 };
        sent(uid).at(20, Event::DeadLetter { uid }).at(999, dead)
    };
    sent(1).run(20, 5, group, 1).shows(&[]);
    for (story, violation) in [(retried(1), RetryUsed), (died(1), ValidMessageDied)] {
        let with = |fault, process, from, to| story.clone().fault(fault, process, from, to);
        with(Fault::KillInstance, Some(5), 2, 2).shows(&[]);
        with(Fault::Partition, Some(5), 12, 19).shows(&[]);

        for unexplained in [
            story.clone(),
            with(Fault::KillInstance, Some(2), 12, 12),
            with(Fault::KillInstance, Some(5), 30, 30),
            with(Fault::KillInstance, Some(5), 2, 2).by(3, 6, Event::NewVersion),
            with(Fault::Partition, Some(5), 1, 3),
            with(Fault::BlockThreads, Some(5), 12, 19),
            with(Fault::StepClock, None, 12, 19),
        ] {
            unexplained.shows(&[violation]);
        }
    }
    // Every version can decode the old shape.
    retried(2).fault(Fault::KillInstance, Some(5), 2, 2).shows(&[RetryUsed]);
    died(2).fault(Fault::KillInstance, Some(5), 2, 2).shows(&[ValidMessageDied]);
}

#[test]
fn every_tick_has_one_message() {
    let due = |tick: u64| tick * TICK.as_micros() as u64;
    let ticks = |skipped| {
        let ticks = (1..10).filter(|tick| *tick != skipped);
        ticks.fold(Story::new(), |story, tick| story.run(20, 1, Group::Tick, due(tick)))
    };
    ticks(0).shows(&[]);
    ticks(3).shows(&[TickLostOrDoubled]);
    let again = Event::Began { run: 500, group: Group::Tick, uid: due(2), id: 1, retries: 0 };
    ticks(0).at(30, again).shows(&[UnexplainedDuplicate, TickLostOrDoubled]);
}

#[test]
fn a_publish_makes_one_message_at_most_and_tells_the_truth() {
    let told = |outcome| Story::new().at(1, Event::Published { uid: 1, outcome });
    let arrived = |story: Story, id| story.at(2, Event::PublishArrived { uid: 1, id });
    told(Outcome::Committed).shows(&[Lost]);
    told(Outcome::Unknown).shows(&[]);
    told(Outcome::RolledBack).shows(&[]);
    arrived(told(Outcome::Unknown), 5).shows(&[]);
    arrived(told(Outcome::RolledBack), 5).shows(&[FalseOutcome]);
    arrived(arrived(told(Outcome::Committed), 5), 5).shows(&[]);
    arrived(arrived(told(Outcome::Committed), 5), 6).shows(&[Phantom]);
}

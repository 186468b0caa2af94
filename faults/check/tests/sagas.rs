//! Workflows.

use super::*;

#[test]
fn a_saga_is_shipped_or_undone_with_each_transaction_once_and_no_signal_lost() {
    use crate::saga::Deed::{self, *};
    let shipped = [Start, Pay, Reserve, Charge, Charge, Book, Parcel, Label, Parcel, Parcel, Ship];
    let timed_out = [Start, Reserve, Charge, TimeOut, Refund, Refund, Release];
    let story = |deeds: &[Deed], unended: &[&str]| {
        let runs = [(2, &shipped[..]), (3, &timed_out[..]), (1, deeds)];
        let deeds = runs.iter().flat_map(|(uid, deeds)| deeds.iter().map(|deed| (*uid, *deed)));
        let unended = unended.iter().map(|run| run.to_string()).collect();
        Story::new().at(999, Event::Sagas { deeds: deeds.collect(), unended })
    };
    let saga = |deeds: &[Deed]| story(deeds, &[]);
    let without = |deeds: &[Deed], left_out| {
        saga(&Vec::from_iter(deeds.iter().copied().filter(|it| *it != left_out)))
    };
    let with = |deeds: &[Deed], added| saga(&[deeds, &[added]].concat());
    let paid_at = |second| {
        with(&timed_out, Pay).at(10, Event::Charging { uid: 1 }).at(second, Event::Paid { uid: 1 })
    };
    saga(&[Start, Cancel]).shows(&[]);
    saga(&[Start, Reserve, Cancel, Charge, Release]).shows(&[]);
    paid_at(14).shows(&[]);
    paid_at(12).fault(Fault::StepClock, None, 11, 12).shows(&[]);

    with(&shipped, Reserve).shows(&[EffectDoubled]);
    with(&shipped, Parcel).shows(&[EffectDoubled]);
    without(&shipped, Reserve).shows(&[EffectMissing]);
    without(&shipped, Label).shows(&[EffectMissing]);
    saga(&[Start]).shows(&[EffectMissing]);
    without(&shipped, Start).shows(&[Phantom]);
    without(&shipped, Pay).shows(&[Phantom]);
    with(&shipped, Refund).shows(&[Phantom]);
    paid_at(12).shows(&[SignalLost]);
    paid_at(5).shows(&[SignalLost]);
    without(&timed_out, Refund).shows(&[CompensationMissed]);
    saga(&[Start, Reserve, Cancel]).shows(&[CompensationMissed]);
    saga(&[Start, Reserve, Charge, TimeOut, Release, Refund]).shows(&[OutOfOrder]);
    saga(&[Start, Pay, Reserve, Charge, Book, Parcel, Label, Parcel, Ship, Parcel])
        .shows(&[OutOfOrder]);
    story(&[], &["message 7 has status 0"]).shows(&[RunNeverEnded]);
    Story::new().at(999, Event::Sagas { deeds: Vec::new(), unended: Vec::new() }).shows(&[Vacuous]);
}

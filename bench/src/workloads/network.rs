//! The drain, the flow and the latency with 1 ms added to each round trip. The proxy takes CPU time
//! too, so the yardstick with no delay also goes through it.

use std::time::Duration;

use super::{Contender, WIDE_BACKLOG, Workload, drain, flow, latency};
use crate::designs::Kind;

const DELAY: Duration = Duration::from_millis(1);

pub fn drain() -> Workload {
    let workload = Workload::new("network-drain", "the drain, 1 ms from the server", WIDE_BACKLOG);
    compare(workload, drain::contender, Kind::BARE)
}

pub fn flow() -> Workload {
    let workload = Workload::new("network-flow", "the flow, 1 ms from the server", 5_000);
    compare(workload, flow::contender, Kind::BARE)
}

pub fn latency() -> Workload {
    let workload = Workload::new("network-latency", "commit to handler, 1 ms from the server", 500);
    let other = latency::contender("other-instance", latency::OTHER_INSTANCE);
    compare(workload, latency::contender, Kind::BareHandOff)
        .with(other.behind(DELAY).versus("bare-scan", None))
        .with(latency::contender("bare-scan", latency::BARE_SCAN).behind(DELAY))
}

fn compare(workload: Workload, contender: fn(&str, Kind) -> Contender, bare: Kind) -> Workload {
    let library = contender("library", Kind::LIBRARY).behind(DELAY);
    workload
        .with(library.versus("bare", None).versus("no-delay", None))
        .with(contender("bare", bare).behind(DELAY))
        .with(contender("no-delay", Kind::LIBRARY).behind(Duration::ZERO))
}

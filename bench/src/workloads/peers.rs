//! The peers' entries in the workloads that they support: tuned, and on their defaults.

use std::time::Duration;

use super::{Contender, Workload, bulk, drain, flow, latency};
use crate::designs::Kind;
use crate::designs::peers::{apalis, ruststream};

/// As bare SQL pauses under load.
const POLL: Duration = Duration::from_millis(20);
/// The least that their timers resolve. It buys latency with a busy server.
const EAGER_POLL: Duration = Duration::from_millis(1);

const SINGLE: Kind = Kind::Ruststream(ruststream::Settings::Single { poll: POLL });
const BATCHES: Kind = Kind::Ruststream(ruststream::Settings::Batches { poll: POLL });
const RUSTSTREAM_DEFAULT: Kind = Kind::Ruststream(ruststream::Settings::Default);
const APALIS: Kind = Kind::Apalis(apalis::Settings::Tuned { poll: POLL });
const APALIS_DEFAULT: Kind = Kind::Apalis(apalis::Settings::Default);

pub fn join([drain, flow, bulk, latency]: [Workload; 4]) -> [Workload; 4] {
    [
        drain.with_all(in_drain().map(Contender::peer)),
        flow.with_all(in_flow().map(Contender::peer)),
        bulk.with_all(in_bulk().map(Contender::peer)),
        latency.with_all(in_latency().map(Contender::peer)),
    ]
}

fn in_drain() -> [Contender; 5] {
    [
        ("ruststream-batch", "ruststream-sqlx, 4 batches of 500", BATCHES, 4),
        ("ruststream", "ruststream-sqlx, 32 workers", SINGLE, 20),
        ("ruststream-default", "ruststream-sqlx, defaults", RUSTSTREAM_DEFAULT, 100),
        ("apalis", "apalis-mysql, buffer of 500", APALIS, 40),
        ("apalis-default", "apalis-mysql, defaults", APALIS_DEFAULT, 125),
    ]
    .map(|(name, title, kind, divisor)| drain::metered(name, kind).titled(title).share(divisor))
}

/// apalis-mysql cannot send in the caller's transaction.
fn in_flow() -> [Contender; 3] {
    [
        flow::contender("ruststream-batch", BATCHES),
        flow::contender("ruststream", SINGLE).share(2),
        flow::contender("ruststream-default", RUSTSTREAM_DEFAULT).share(8),
    ]
}

/// No setting of either changes how it sends.
fn in_bulk() -> [Contender; 2] {
    [bulk::contender("ruststream", BATCHES).share(10), bulk::contender("apalis", APALIS).share(40)]
}

fn in_latency() -> [Contender; 5] {
    let poll = EAGER_POLL;
    [
        latency::contender("ruststream", Kind::Ruststream(ruststream::Settings::Single { poll })),
        latency::contender("ruststream-woken", Kind::Ruststream(ruststream::Settings::Woken)),
        latency::contender("ruststream-default", RUSTSTREAM_DEFAULT),
        latency::contender("apalis", Kind::Apalis(apalis::Settings::Tuned { poll })),
        // Its poll backs off for as long as it runs, so a longer run would only be slower.
        latency::contender("apalis-default", APALIS_DEFAULT).share(3),
    ]
}

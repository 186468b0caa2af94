//! The drain and the bulk send over sizes of payload, each beside bare SQL with the same input.

use super::{Contender, WIDE_BACKLOG, Workload, bulk, drain};
use crate::designs::Kind;

const SIZES: [(&str, usize); 6] = [
    ("16B", 16),
    ("256B", 256),
    ("4KiB", 4 << 10),
    ("16KiB", 16 << 10),
    ("128KiB", 128 << 10),
    ("1MiB", 1 << 20),
];

pub fn drain() -> Workload {
    sweep("payload-drain", "a drain of payloads from 16 B to 1 MiB", drain::metered)
}

pub fn send() -> Workload {
    sweep("payload-send", "a bulk send of payloads from 16 B to 1 MiB", bulk::contender)
}

fn sweep(
    name: &'static str,
    about: &'static str,
    contender: fn(&str, Kind) -> Contender,
) -> Workload {
    let points = SIZES.into_iter().flat_map(|(size, bytes)| {
        let bare = format!("{size}-bare");
        let pair =
            [contender(size, Kind::LIBRARY).versus(&bare, None), contender(&bare, Kind::BARE)];
        // From 1 KiB up, each point moves the same number of bytes.
        pair.map(|each| each.payload(bytes).share(bytes.div_ceil(1 << 10)))
    });
    Workload::new(name, about, WIDE_BACKLOG).with_all(points)
}

//! Cutting a list into parts that each fit in a statement or a batch.

use std::ops::Range;

/// How many leading items fit in `max_bytes`. The first always does, so that work goes on.
pub(crate) fn fitting(sizes: impl IntoIterator<Item = usize>, max_bytes: usize) -> usize {
    let mut total: usize = 0;
    let fits = |(index, size): &(usize, usize)| {
        total = total.saturating_add(*size);
        *index == 0 || total <= max_bytes
    };
    sizes.into_iter().enumerate().take_while(fits).count()
}

/// Splits items into consecutive parts within `max_bytes`. `shape` may shorten each part.
pub(crate) fn split<T>(
    items: &[T],
    size: impl Fn(&T) -> usize,
    max_bytes: usize,
    shape: impl Fn(usize) -> usize,
) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    let mut start = 0;
    while start < items.len() {
        let window = items[start..].iter().take(shape(usize::MAX));
        let count = shape(fitting(window.map(&size), max_bytes));
        parts.push(start..start + count);
        start += count;
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_every_item_once_and_keep_within_their_bounds() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let largest = 1 << rng.u32(0..14);
            let sizes: Vec<usize> =
                (0..rng.usize(0..300)).map(|_| rng.usize(0..=largest)).collect();
            let (max_bytes, max_rows) = (rng.usize(1..5000), rng.usize(1..64));
            let parts = split(&sizes, |size| *size, max_bytes, |n| n.min(max_rows));

            let covered: Vec<usize> = parts.iter().cloned().flatten().collect();
            assert_eq!(covered, (0..sizes.len()).collect::<Vec<_>>());
            for part in parts {
                let bytes: usize = sizes[part.clone()].iter().sum();
                assert!((1..=max_rows).contains(&part.len()));
                assert!(bytes <= max_bytes || part.len() == 1);
                if let Some(next) = sizes.get(part.end) {
                    assert!(part.len() == max_rows || bytes + next > max_bytes);
                }
            }
        }
    }
}

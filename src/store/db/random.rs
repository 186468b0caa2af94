//! Random ids and tokens.

/// 62 random bits. Other languages' drivers are happier below 2^63.
pub(crate) fn random_id() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1 & (u64::MAX >> 2)
}

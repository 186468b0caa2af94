//! Typed topic names.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use crate::{Error, limits};

/// The group of a subscription that names none.
pub const DEFAULT_GROUP: &str = "default";

/// A topic's name, tied to the type of its payloads.
///
/// A name has 1 to 128 bytes and no control characters. Names compare byte for byte.
///
/// ```
/// use reliable_mq::Topic;
///
/// const ORDER_PAID: Topic<u64> = Topic::new("order.paid");
/// let from_settings = Topic::<u64>::parse("order.paid")?;
/// assert_eq!(ORDER_PAID, from_settings);
/// # Ok::<(), reliable_mq::Error>(())
/// ```
pub struct Topic<T> {
    name: Cow<'static, str>,
    payload: PhantomData<fn(T) -> T>,
}

impl<T> Topic<T> {
    /// A topic for a constant. A bad name is refused when the topic is used.
    pub const fn new(name: &'static str) -> Self {
        Self { name: Cow::Borrowed(name), payload: PhantomData }
    }

    /// A topic whose name is known only at run time. A bad one is an [`Error::InvalidInput`].
    pub fn parse(name: impl Into<String>) -> Result<Self, Error> {
        let topic = Self { name: Cow::Owned(name.into()), payload: PhantomData };
        topic.checked()?;
        Ok(topic)
    }

    /// The name, as the `topic` column holds it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn checked(&self) -> Result<Cow<'static, str>, Error> {
        limits::check_name("topic name", &self.name)?;
        Ok(self.name.clone())
    }
}

// Written out because a derive would ask the same of `T`.
impl<T> Clone for Topic<T> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), payload: PhantomData }
    }
}

impl<T> PartialEq for Topic<T> {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl<T> Eq for Topic<T> {}

impl<T> Hash for Topic<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl<T> fmt::Debug for Topic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Topic").field(&self.name).finish()
    }
}

impl<T> fmt::Display for Topic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

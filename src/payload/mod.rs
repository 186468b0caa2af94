//! Turning payloads into bytes and back.

mod depth;
mod finite;

use std::ops::Deref;

use serde::Serialize;
use serde::de::DeserializeOwned;

use depth::DepthLimit;
use finite::Finite;

/// A payload that is stored and delivered byte for byte, for encodings other than JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Raw(pub Vec<u8>);

impl<B: Into<Vec<u8>>> From<B> for Raw {
    fn from(bytes: B) -> Self {
        Self(bytes.into())
    }
}

impl AsRef<[u8]> for Raw {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Deref for Raw {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A payload that can be sent: any [`Serialize`] type as JSON, or [`Raw`].
///
/// A send refuses NaN, infinity, and more than 127 levels of nesting, which no handler would get back.
#[diagnostic::on_unimplemented(note = "derive `serde::Serialize`, or use `reliable_mq::Raw`")]
pub trait Encode {
    #[doc(hidden)]
    fn to_payload(&self) -> serde_json::Result<Vec<u8>>;
}

/// A payload that can be handled: any [`DeserializeOwned`] type from JSON, or [`Raw`].
#[diagnostic::on_unimplemented(note = "derive `serde::Deserialize`, or use `reliable_mq::Raw`")]
pub trait Decode: Sized + Send + 'static {
    #[doc(hidden)]
    fn from_payload(bytes: Vec<u8>) -> serde_json::Result<Self>;
}

impl<T: Serialize> Encode for T {
    fn to_payload(&self) -> serde_json::Result<Vec<u8>> {
        let mut json = Vec::with_capacity(128);
        let mut serializer =
            serde_json::Serializer::with_formatter(&mut json, DepthLimit::default());
        self.serialize(Finite::new(&mut serializer))?;
        Ok(json)
    }
}

impl<T: DeserializeOwned + Send + 'static> Decode for T {
    fn from_payload(bytes: Vec<u8>) -> serde_json::Result<Self> {
        serde_json::from_slice(&bytes)
    }
}

impl Encode for Raw {
    fn to_payload(&self) -> serde_json::Result<Vec<u8>> {
        Ok(self.0.clone())
    }
}

impl Decode for Raw {
    fn from_payload(bytes: Vec<u8>) -> serde_json::Result<Self> {
        Ok(Self(bytes))
    }
}

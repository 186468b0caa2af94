//! A serializer that refuses NaN and infinity, which serde_json would write as `null`.

use std::fmt::Display;

use serde::ser::{self, Error, Serialize, Serializer};

/// Wraps a value, its serializer or one of that serializer's compounds, and so sees every float.
pub(super) struct Finite<T> {
    inner: T,
    /// The nearest enclosing field of a struct, for the error.
    field: Option<&'static str>,
}

impl<T> Finite<T> {
    pub(super) fn new(inner: T) -> Self {
        Self { inner, field: None }
    }

    fn check<E: Error>(&self, number: f64) -> Result<(), E> {
        if number.is_finite() {
            return Ok(());
        }
        let place = self.field.map(|field| format!(" in the field `{field}`")).unwrap_or_default();
        Err(E::custom(format!("{number}{place} is not a finite number")))
    }
}

impl<T: Serialize + ?Sized> Serialize for Finite<&T> {
    fn serialize<S: Serializer>(&self, inner: S) -> Result<S::Ok, S::Error> {
        self.inner.serialize(Finite { inner, field: self.field })
    }
}

type Name = &'static str;

/// Methods whose arguments hold no float.
macro_rules! forward {
    ($($method:ident($($argument:ident: $kind:ty),*);)*) => {$(
        fn $method(self, $($argument: $kind),*) -> Result<S::Ok, S::Error> {
            self.inner.$method($($argument),*)
        }
    )*};
}

/// Methods that end in one nested value.
macro_rules! wrap_value {
    ($($method:ident($($argument:ident: $kind:ty),*);)*) => {$(
        fn $method<T: Serialize + ?Sized>(self, $($argument: $kind,)* inner: &T) -> Result<S::Ok, S::Error> {
            self.inner.$method($($argument,)* &Finite { inner, field: self.field })
        }
    )*};
}

/// Methods that begin a compound.
macro_rules! wrap_compound {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $compound:ident;)*) => {$(
        type $compound = Finite<S::$compound>;

        fn $method(self, $($argument: $kind),*) -> Result<Self::$compound, S::Error> {
            Ok(Finite { inner: self.inner.$method($($argument),*)?, field: self.field })
        }
    )*};
}

impl<S: Serializer> Serializer for Finite<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_f32(self, number: f32) -> Result<S::Ok, S::Error> {
        self.check(number.into())?;
        self.inner.serialize_f32(number)
    }

    fn serialize_f64(self, number: f64) -> Result<S::Ok, S::Error> {
        self.check(number)?;
        self.inner.serialize_f64(number)
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.inner.collect_str(value)
    }

    forward! {
        serialize_bool(value: bool);
        serialize_i8(value: i8);
        serialize_i16(value: i16);
        serialize_i32(value: i32);
        serialize_i64(value: i64);
        serialize_i128(value: i128);
        serialize_u8(value: u8);
        serialize_u16(value: u16);
        serialize_u32(value: u32);
        serialize_u64(value: u64);
        serialize_u128(value: u128);
        serialize_char(value: char);
        serialize_str(value: &str);
        serialize_bytes(value: &[u8]);
        serialize_none();
        serialize_unit();
        serialize_unit_struct(name: Name);
        serialize_unit_variant(name: Name, index: u32, variant: Name);
    }

    wrap_value! {
        serialize_some();
        serialize_newtype_struct(name: Name);
        serialize_newtype_variant(name: Name, index: u32, variant: Name);
    }

    wrap_compound! {
        serialize_seq(len: Option<usize>) -> SerializeSeq;
        serialize_tuple(len: usize) -> SerializeTuple;
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct;
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant;
        serialize_map(len: Option<usize>) -> SerializeMap;
        serialize_struct(name: Name, len: usize) -> SerializeStruct;
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant;
    }
}

/// Implements a compound. Each of its methods takes one nested value, after its name if it has one.
macro_rules! compound {
    ($compound:ident: $($method:ident($($name:ident)?)),*) => {
        impl<S: ser::$compound> ser::$compound for Finite<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? inner: &T) -> Result<(), S::Error> {
                let field = None$(.or(Some($name)))?.or(self.field);
                self.inner.$method($($name,)? &Finite { inner, field })
            })*

            fn end(self) -> Result<S::Ok, S::Error> {
                self.inner.end()
            }
        }
    };
}

compound!(SerializeSeq: serialize_element());
compound!(SerializeTuple: serialize_element());
compound!(SerializeTupleStruct: serialize_field());
compound!(SerializeTupleVariant: serialize_field());
compound!(SerializeMap: serialize_key(), serialize_value());
compound!(SerializeStruct: serialize_field(name));
compound!(SerializeStructVariant: serialize_field(name));

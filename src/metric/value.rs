//! Readings on their way from a source to a client.

use std::sync::Arc;

/// A reading. It is converted to its metric's type when served, and is no value if it does not
/// fit or is not finite.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(untagged)]
pub enum Value {
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Text(Arc<str>),
}

impl Value {
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::Unsigned(number) => Some(number),
            _ => self.as_i64()?.try_into().ok(),
        }
    }

    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::Unsigned(number) => number.try_into().ok(),
            Self::Signed(number) => Some(number),
            Self::Float(number) => (number.abs() < i64::MAX as f64).then(|| number.round() as i64),
            Self::Text(_) => None,
        }
    }

    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Unsigned(number) => Some(number as f64),
            Self::Signed(number) => Some(number as f64),
            Self::Float(number) => number.is_finite().then_some(number),
            Self::Text(_) => None,
        }
    }
}

macro_rules! value_from {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
value_from!(bool => Unsigned, u32 => Unsigned, u64 => Unsigned, i32 => Signed, i64 => Signed);
value_from!(f64 => Float, &str => Text, String => Text, Arc<str> => Text);

/// One metric's values by instance id. The buffer is reused from fetch to fetch.
#[derive(Debug, Default)]
pub struct Values(Vec<(u32, Value)>);

impl Values {
    /// The instance id of a metric without an instance domain.
    pub const SINGULAR: u32 = u32::MAX;

    #[inline]
    pub fn push(&mut self, instance: u32, value: impl Into<Value>) {
        self.0.push((instance, value.into()));
    }

    pub fn push_singular(&mut self, value: impl Into<Value>) {
        self.push(Self::SINGULAR, value);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl std::ops::Deref for Values {
    type Target = [(u32, Value)];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

//! Lists in the config, for `#[serde(deserialize_with)]`. Each also takes a lone value.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Of paths and the like, in which a comma is an ordinary character.
pub fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    input.deserialize_any(ListVisitor { splits_at_commas: false, item: PhantomData })
}

/// Of names, so that `"a, b"` is `["a", "b"]`.
pub fn names<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    input.deserialize_any(ListVisitor { splits_at_commas: true, item: PhantomData })
}

/// As [`names`], for keywords in any letter case. `T` knows them in lower case.
pub fn keywords<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    Ok(names(input)?.into_iter().map(|Keyword(keyword)| keyword).collect())
}

struct Keyword<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Keyword<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_str(KeywordVisitor(PhantomData)).map(Self)
    }
}

/// Only an error that arises in a visitor is given the line of the item, and not that of its list.
struct KeywordVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for KeywordVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a word in quotes")
    }

    fn visit_str<E: Error>(self, word: &str) -> Result<T, E> {
        T::deserialize(word.to_lowercase().into_deserializer())
    }
}

struct ListVisitor<T> {
    splits_at_commas: bool,
    item: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value in quotes, or a list of them")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        let items = match self.splits_at_commas {
            true => text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect(),
            false => vec![text],
        };
        items.into_iter().map(|item| T::deserialize(item.into_deserializer())).collect()
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(number.into_deserializer())?])
    }
}

//! One field, or one set of fields, as the config or a counter CSV names it.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::{Deserializer, Error, Visitor};

use super::entity_kind::HIGHEST_FIELD;
use crate::source::gpu::fields::{self, FieldRow};
use crate::text;

/// An entry of `gpu.fields`, or the first column of a CSV row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldChoice {
    Default,
    All,
    One { id: u16, by_number: bool },
}

impl FieldChoice {
    /// As `parse`, but an unknown name is `Err(None)`, with no search for a likely spelling.
    pub fn find(word: &str) -> Result<Self, Option<String>> {
        let by_number = word.starts_with(|c: char| c.is_ascii_digit() || c == '-');
        let id = match word.to_lowercase().as_str() {
            "default" => return Ok(Self::Default),
            "all" => return Ok(Self::All),
            _ if by_number => {
                word.parse().ok().filter(|id| (1..=HIGHEST_FIELD).contains(id)).ok_or_else(
                    || {
                        let word = text::shorten(word, 80);
                        format!("{word} is not a field id from 1 to {HIGHEST_FIELD}")
                    },
                )?
            }
            _ => fields::find(word).ok_or(None)?,
        };
        if fields::row(id) == Some(&FieldRow::Blob) {
            let name = fields::describe(id);
            return Err(Some(format!("{name} is a structure, neither a number nor text")));
        }
        Ok(Self::One { id, by_number })
    }
}

impl FromStr for FieldChoice {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        Self::find(word).map_err(|cause| cause.unwrap_or_else(|| unknown_field(word, true)))
    }
}

pub fn unknown_field(word: &str, suggest: bool) -> String {
    let names = if suggest { fields::all_names() } else { Vec::new() };
    let advice = match text::nearest(word, names.iter().map(String::as_str)) {
        Some(name) => format!("did you mean {name}?"),
        None => "a field that is newer than DCGM 4.6 can be given by its id".to_owned(),
    };
    format!("unknown field {}; {advice}", text::shorten(word, 80))
}

impl<'de> Deserialize<'de> for FieldChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NameOrId;

        impl Visitor<'_> for NameOrId {
            type Value = FieldChoice;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a DCGM field's name or id")
            }

            fn visit_str<E: Error>(self, name: &str) -> Result<FieldChoice, E> {
                name.parse().map_err(E::custom)
            }

            fn visit_i64<E: Error>(self, id: i64) -> Result<FieldChoice, E> {
                self.visit_str(&id.to_string())
            }
        }

        deserializer.deserialize_any(NameOrId)
    }
}

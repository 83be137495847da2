//! JSON in and out, with errors that name the field.

use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::{error::Category, value::RawValue};

use crate::{Code, Problem};

/// Parses what a user sent. A byte order mark, as some editors write one, is passed over.
pub fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Problem> {
    let text = str::from_utf8(bytes).map_err(|error| Code::InvalidJson.because(format!("not valid JSON: {error}")))?;
    parse_text(text.trim_prefix('\u{feff}'))
}

pub fn parse_text<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Problem> {
    serde_json::from_str(text).map_err(|error| {
        if error.classify() != Category::Data {
            return Code::InvalidJson.because(format!("not valid JSON: {error}"));
        }
        // Tracking the path is slow, so only a failed parse is repeated with it.
        let mut reader = serde_json::Deserializer::from_str(text);
        match serde_path_to_error::deserialize::<_, T>(&mut reader) {
            Err(located) => Code::InvalidField.because(located.to_string()),
            Ok(_) => Code::InvalidField.because(error.to_string()),
        }
    })
}

/// Any JSON that a `Value` could hold, read without building one. A `RawValue` checks neither depth, numbers nor escapes.
pub struct Checked;

impl<'de> Deserialize<'de> for Checked {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let nowhere = &mut serde_json::Serializer::new(std::io::sink());
        serde_transcode::transcode(deserializer, nowhere).map(|()| Self).map_err(D::Error::custom)
    }
}

pub fn text(value: &impl Serialize) -> String {
    // Room for a typical call: growing a buffer costs more than filling it.
    let mut bytes = Vec::with_capacity(256);
    write(&mut bytes, value);
    finish(bytes)
}

#[expect(clippy::expect_used, reason = "only a map with non-string keys fails, whatever it holds")]
pub(crate) fn write(bytes: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(bytes, value).expect("our own types serialise");
}

#[expect(clippy::expect_used, reason = "all of it was text")]
pub(crate) fn finish(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).expect("JSON is UTF-8")
}

/// As [`text`], for other JSON to hold. It costs a second pass.
#[expect(clippy::expect_used, reason = "as for `write`")]
pub fn raw(value: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("our own types serialise")
}

/// For `serialize_with`. It is the text that chrono gives, but in one piece: chrono hands serde a character at a time.
pub fn time<S: Serializer>(time: &(impl Into<Option<DateTime<Utc>>> + Copy), serializer: S) -> Result<S::Ok, S::Error> {
    (*time).into().map(|time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true)).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_checked_is_what_a_value_can_hold() {
        let deep = "[".repeat(200) + &"]".repeat(200);
        for (text, is_good) in
            [(r#"{"a":[1.5,"\u00e9"]}"#, true), (r#"["\ud800"]"#, false), ("[1e999]", false), (&deep, false)]
        {
            assert_eq!(parse_text::<Checked>(text).is_ok(), is_good, "{text}");
            assert_eq!(parse_text::<serde_json::Value>(text).is_ok(), is_good, "{text}");
        }
    }
}

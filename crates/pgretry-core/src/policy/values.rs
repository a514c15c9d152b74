//! One value of a policy file, checked as it is read.

use std::fmt;
use std::time::Duration;

use serde::de::{DeserializeSeed, Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::error::PolicyError;

/// In one duration. humantime panics on a sum of exactly 2^64 seconds, which takes more to write.
const MAX_DIGITS: usize = 16;

/// A string, converted by a function that may refuse it.
pub(super) struct Text<F>(pub(super) &'static str, pub(super) F);

impl<'de, T, F: FnOnce(String) -> Result<T, String>> DeserializeSeed<'de> for Text<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<T, F: FnOnce(String) -> Result<T, String>> Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.1(text.to_owned()).map_err(E::custom)
    }
}

/// The type of a setting's value.
pub(super) trait Value: Copy {
    fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

impl Value for u32 {
    fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

impl Value for bool {
    fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

impl Value for f64 {
    fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

impl Value for Duration {
    fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const WANTED: &str = r#"a duration such as "250ms", "5s" or "24h""#;
        let parse = |text: String| {
            // To humantime, a capital M is a month.
            if text.contains(char::is_uppercase) {
                return Err(format!(
                    "expected {WANTED}, with the unit in lower case, not {text:?}"
                ));
            }
            let digits = text.bytes().filter(u8::is_ascii_digit).count();
            let parsed = (digits <= MAX_DIGITS).then(|| humantime::parse_duration(&text).ok());
            parsed.flatten().ok_or_else(|| format!("expected {WANTED}, not {text:?}"))
        };
        Text(WANTED, parse).deserialize(deserializer)
    }
}

type Check<T> = fn(T) -> Result<(), String>;

pub(super) fn read<'de, T: Value, A: MapAccess<'de>>(
    key: &'static str,
    check: Check<T>,
    map: &mut A,
) -> Result<T, A::Error> {
    map.next_value_seed(Checked(key, check))
}

struct Checked<T>(&'static str, Check<T>);

impl<'de, T: Value> DeserializeSeed<'de> for Checked<T> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        let value = T::parse(deserializer)?;
        self.1(value).map_err(|why| D::Error::custom(PolicyError::new(self.0, why)))?;
        Ok(value)
    }
}

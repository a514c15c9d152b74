//! A policy as data.
//!
//! Each value is checked inside its own visitor, because that is where a format such as TOML still
//! knows the line and column.

use std::fmt;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Policy, PolicyBuilder, PolicyError, Rules, Settings};
use crate::{Class, CustomRule};

const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: usize = 64 * 1024;
/// In one duration. humantime panics on a sum of exactly 2^64 seconds, which takes more to write.
const MAX_DIGITS: usize = 16;

impl Policy {
    /// Reads a policy from TOML. Every key is optional, and named as in [`PolicyBuilder`].
    ///
    /// ```
    /// let policy = pgretry_core::Policy::from_toml(
    ///     r#"
    ///     conflict_attempts = 5
    ///     transient_max_delay = "750ms"
    ///
    ///     [[rule]]
    ///     id = "busy_row"
    ///     sqlstate = "55P03"
    ///     class = "conflict"
    ///     "#,
    /// )?;
    /// # Ok::<_, pgretry_core::PolicyError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Text of more than 64 KiB, bad TOML, an unknown key, or whatever [`PolicyBuilder::build`]
    /// refuses. The message gives the line and column, or names both settings that disagree.
    pub fn from_toml(text: &str) -> Result<Self, PolicyError> {
        if text.len() > MAX_BYTES {
            return Err(PolicyError {
                message: format!("a policy may be at most {} KiB long", MAX_BYTES / 1024),
            });
        }
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let File(builder) = toml::from_str(text).map_err(|error| located(text, &error))?;
        builder.build()
    }
}

/// Leaves the line itself out: a file given by mistake may hold a secret.
fn located(text: &str, error: &toml::de::Error) -> PolicyError {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let line = before.matches('\n').count() + 1;
    let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
    // serde quotes an unknown name as it stands, control characters included.
    let visible = |c: char| if c.is_control() { c.escape_debug().collect() } else { c.to_string() };
    let why = error.message().chars().map(visible).collect();
    PolicyError::new(&format!("line {line}, column {column}"), why)
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        File::deserialize(deserializer)?.0.build().map_err(D::Error::custom)
    }
}

struct File(PolicyBuilder);

impl<'de> Deserialize<'de> for File {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(File(PolicyBuilder::default()))
    }
}

impl<'de> Visitor<'de> for File {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of settings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let known = |key: String| {
            let found = Settings::KEYS.iter().find(|known| **known == key);
            found.copied().ok_or_else(|| {
                format!("unknown setting {key:?}, expected one of {}", Settings::KEYS.join(", "))
            })
        };
        while let Some(key) = map.next_key_seed(Text("the name of a setting", known))? {
            match key {
                "rule" => self.0.rules = map.next_value_seed(RuleList)?,
                "reclassify" => self.0.classes = map.next_value_seed(ClassTable)?,
                "version" => drop(read(key, check_version, &mut map)?),
                setting => self.0.settings.read(setting, &mut map)?,
            }
        }
        Ok(self)
    }
}

fn check_version(version: u32) -> Result<(), String> {
    match version {
        FORMAT_VERSION => Ok(()),
        other => Err(format!("this release reads version {FORMAT_VERSION}, not {other}")),
    }
}

/// A string, converted by a function that may refuse it.
struct Text<F>(&'static str, F);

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

/// Makes a visitor its own seed.
macro_rules! seed {
    ($visitor:ty, $method:ident) => {
        impl<'de> DeserializeSeed<'de> for $visitor {
            type Value = <Self as Visitor<'de>>::Value;

            fn deserialize<D: Deserializer<'de>>(
                self,
                deserializer: D,
            ) -> Result<Self::Value, D::Error> {
                deserializer.$method(self)
            }
        }
    };
}

struct RuleList;
seed!(RuleList, deserialize_seq);

impl<'de> Visitor<'de> for RuleList {
    type Value = Vec<CustomRule>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of rules, each under [[rule]]")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut table = Rules::default();
        std::iter::from_fn(|| list.next_element_seed(NextRule(&mut table)).transpose()).collect()
    }
}

struct NextRule<'a>(&'a mut Rules);
seed!(NextRule<'_>, deserialize_map);

impl<'de> Visitor<'de> for NextRule<'_> {
    type Value = CustomRule;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a rule with an id, a sqlstate and a class")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<CustomRule, A::Error> {
        let rule = CustomRule::deserialize(MapAccessDeserializer::new(map))?;
        self.0.add(&rule).map_err(A::Error::custom)?;
        Ok(rule)
    }
}

struct ClassTable;
seed!(ClassTable, deserialize_map);

impl<'de> Visitor<'de> for ClassTable {
    type Value = Vec<(String, Class)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table from the ids of rules to their new classes")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut table = Rules::default();
        let mut classes = Vec::new();
        while let Some(id) = map.next_key::<String>()? {
            let class = map.next_value_seed(Text("a class", |name: String| {
                let name =
                    serde::de::value::StringDeserializer::<serde::de::value::Error>::new(name);
                let class = Class::deserialize(name).map_err(|error| error.to_string())?;
                table.reclassify(&id, class).map(|()| class)
            }))?;
            classes.push((id, class));
        }
        Ok(classes)
    }
}

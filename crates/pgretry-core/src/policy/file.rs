//! A policy as data.
//!
//! Each value is checked inside its own visitor, because that is where a format such as TOML still
//! knows the line and column.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::checked::Policy;
use super::error::PolicyError;
use super::settings::{PolicyBuilder, PolicySettings};
use super::values::{Text, read};
use crate::rules::{Class, CustomRule, Rules};

const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: usize = 64 * 1024;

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
        Self::from_toml_over(PolicyBuilder::default(), text)
    }

    /// As [`from_toml`](Self::from_toml), with other defaults.
    #[doc(hidden)]
    pub fn from_toml_over(defaults: PolicyBuilder, text: &str) -> Result<Self, PolicyError> {
        if text.len() > MAX_BYTES {
            return Err(PolicyError {
                message: format!("a policy may be at most {} KiB long", MAX_BYTES / 1024),
            });
        }
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let read =
            toml::Deserializer::parse(text).and_then(|toml| toml.deserialize_map(File(defaults)));
        let File(builder) = read.map_err(|error| located(text, &error))?;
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
            let found = PolicySettings::KEYS.iter().find(|known| **known == key);
            found.copied().ok_or_else(|| {
                format!(
                    "unknown setting {key:?}, expected one of {}",
                    PolicySettings::KEYS.join(", ")
                )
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

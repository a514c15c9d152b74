//! Text values packed into one buffer. With a `String` for each, a million short values would take
//! twenty times the room of their JSON.

use serde::{Deserialize, Serialize, Serializer};

/// In JSON, an array of strings and nulls.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<Option<String>>")]
pub(super) struct Cells {
    text: String,
    /// No value is longer than a message of the protocol, whose length has 32 bits.
    lengths: Vec<Option<u32>>,
}

/// In JSON, an array of such arrays.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<Vec<Option<String>>>")]
pub(super) struct Rows {
    cells: Cells,
    widths: Vec<u32>,
}

impl Cells {
    pub(super) fn of<'a>(values: impl IntoIterator<Item = Option<&'a str>>) -> Self {
        let mut cells = Self::default();
        values.into_iter().for_each(|value| cells.push(value));
        cells
    }

    fn push(&mut self, value: Option<&str>) {
        self.text.push_str(value.unwrap_or_default());
        self.lengths.push(value.map(|value| value.len() as u32));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Option<&str>> {
        let mut rest = self.text.as_str();
        self.lengths.iter().map(move |length| {
            let (value, after) = rest.split_at_checked((*length)? as usize)?;
            rest = after;
            Some(value)
        })
    }
}

impl Rows {
    pub(super) fn push(&mut self, row: &[Option<&str>]) {
        row.iter().for_each(|value| self.cells.push(*value));
        self.widths.push(row.len() as u32);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Vec<Option<&str>>> {
        let mut cells = self.cells.iter();
        self.widths.iter().map(move |width| cells.by_ref().take(*width as usize).collect())
    }
}

impl From<Vec<Option<String>>> for Cells {
    fn from(values: Vec<Option<String>>) -> Self {
        Self::of(values.iter().map(Option::as_deref))
    }
}

impl From<Vec<Vec<Option<String>>>> for Rows {
    fn from(stored: Vec<Vec<Option<String>>>) -> Self {
        let mut rows = Self::default();
        for row in stored {
            rows.push(&row.iter().map(Option::as_deref).collect::<Vec<_>>());
        }
        rows
    }
}

impl Serialize for Cells {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl Serialize for Rows {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

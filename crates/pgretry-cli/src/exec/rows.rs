//! What a statement returned. It is held until the outcome is known, and stored under a key.

use serde::{Deserialize, Serialize};

use crate::output;

/// Wider values are shown whole, but do not widen their column.
const MAX_PADDING: usize = 60;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Results {
    pub(super) results: Vec<Reply>,
    /// Whether some rows or replies were left out for their size.
    pub(super) truncated: bool,
    #[serde(skip)]
    room: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Reply {
    pub(super) command: String,
    /// The rows returned or changed.
    pub(super) count: u64,
    /// `None` for a statement that returns no rows.
    pub(super) columns: Option<Vec<String>>,
    pub(super) rows: Vec<Vec<Option<String>>>,
}

impl Results {
    /// Holds about `room` bytes of JSON.
    pub(super) fn with_room(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    /// Takes room for `value`. After the first value that does not fit, none does.
    pub(super) fn admits(&mut self, value: &impl Serialize) -> bool {
        if !self.truncated {
            let size = serde_json::to_vec(value).map_or(usize::MAX, |json| json.len() + 1);
            self.truncated = size > self.room;
            self.room = self.room.saturating_sub(size);
        }
        !self.truncated
    }

    pub(super) fn print(&self) {
        for reply in &self.results {
            match (&reply.columns, reply.command.as_str()) {
                (Some(columns), _) => print_table(columns, reply),
                (None, "INSERT" | "UPDATE" | "DELETE" | "MERGE" | "COPY" | "WITH") => {
                    output::line(format_args!("{} {}", reply.command, reply.count));
                }
                (None, command) => output::line(command),
            }
        }
        if self.truncated {
            output::note(
                "warning: the rest of the output is left out for its size; all the SQL ran",
            );
        }
    }
}

fn print_table(columns: &[String], reply: &Reply) {
    let header = columns.iter().map(|name| output::one_line(name)).collect();
    let cell = |value: &Option<String>| output::one_line(value.as_deref().unwrap_or_default());
    let rows = reply.rows.iter().map(|row| row.iter().map(cell).collect());
    let lines: Vec<Vec<String>> = [header].into_iter().chain(rows).collect();
    let width = |column| {
        let cells = lines.iter().filter_map(|line| line.get(column));
        cells.map(|cell: &String| cell.chars().count()).max().unwrap_or_default().min(MAX_PADDING)
    };
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    for (index, line) in lines.iter().enumerate() {
        let cells = line.iter().zip(&widths).map(|(cell, width)| format!(" {cell:<width$} "));
        output::line(cells.collect::<Vec<_>>().join("|").trim_end());
        if index == 0 {
            let rules: Vec<_> = widths.iter().map(|width| "-".repeat(width + 2)).collect();
            output::line(rules.join("+"));
        }
    }
    output::line(format_args!("({} row{})", reply.count, if reply.count == 1 { "" } else { "s" }));
}

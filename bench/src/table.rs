//! A Markdown table, filled cell by cell.

use std::fmt;

pub struct Table {
    /// Finds its place on the page.
    pub name: &'static str,
    /// The first is over the rows' labels.
    pub columns: Vec<String>,
    /// Each starts with its label.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(name: &'static str, corner: &str) -> Self {
        Self { name, columns: vec![corner.to_owned()], rows: Vec::new() }
    }

    /// Rows and columns stand in the order in which they are first named.
    pub fn set(&mut self, row: &str, column: &str, cell: String) {
        let column = self.columns.iter().position(|name| name == column).unwrap_or_else(|| {
            self.columns.push(column.to_owned());
            self.columns.len() - 1
        });
        let row = self.rows.iter().position(|cells| cells[0] == row).unwrap_or_else(|| {
            self.rows.push(vec![row.to_owned()]);
            self.rows.len() - 1
        });
        self.rows.iter_mut().for_each(|cells| cells.resize(self.columns.len(), String::new()));
        self.rows[row][column] = cell;
    }

    /// Reads what `Display` wrote.
    pub fn parse(name: &'static str, text: &str) -> Self {
        let cells = |line: &str| {
            let inner = line.strip_prefix("| ")?.strip_suffix('|')?;
            Some(inner.split('|').map(|cell| cell.trim().to_owned()).collect())
        };
        let mut rows = text.lines().filter_map(cells);
        Self { name, columns: rows.next().unwrap_or_default(), rows: rows.collect() }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| {} |", self.columns.join(" | "))?;
        writeln!(f, "|---|{}", "--:|".repeat(self.columns.len() - 1))?;
        self.rows.iter().try_for_each(|cells| writeln!(f, "| {} |", cells.join(" | ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_with_gaps_is_read_back_as_it_was_written() {
        let mut table = Table::new("test", "Case");
        table.set("first", "left", "1".into());
        table.set("second", "right", "2".into());
        let read = Table::parse("test", &table.to_string());
        assert_eq!(read.columns, ["Case", "left", "right"]);
        assert_eq!(read.rows, [["first", "1", ""], ["second", "", "2"]]);
    }
}

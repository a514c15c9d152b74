//! The plain forms of `INSERT .. RETURNING`, and how to give one more of its columns a value.

use std::iter::Peekable;
use std::ops::Range;

use super::routines::name_of;
use super::statements::Statement;
use super::token::{Kind, Token};

/// A longer list of rows is not looked into.
const MAX_ROWS: usize = 65_536;
/// PostgreSQL's limit for a table.
pub const MAX_COLUMNS: usize = 1600;
const MAX_SELECTED_TOKENS: usize = 16 * MAX_COLUMNS;

/// An `INSERT .. RETURNING` in a form that can be given values for more columns.
#[derive(Debug)]
pub struct Insert {
    /// `None` if the statement has no list of columns.
    columns: Option<List<Option<Vec<u8>>>>,
    /// Just past the table's name, its alias and its columns.
    head_end: usize,
    has_overriding: bool,
    source: Source,
    rows: Vec<Row>,
}

/// Each item is its place in the text if it is `DEFAULT`.
type Row = List<Option<Range<usize>>>;

#[derive(Debug)]
enum Source {
    DefaultValues(Range<usize>),
    Values,
    /// SQLAlchemy's `SELECT .. FROM (VALUES ..) AS t (..)`, with the ends of its two lists.
    Selected {
        items_end: usize,
        names_end: usize,
    },
    /// Django's `SELECT * FROM UNNEST(..)`, with the end of its arrays.
    Arrays(usize),
}

/// What stands between two parentheses.
#[derive(Debug)]
struct List<T> {
    items: Vec<T>,
    /// Where the closing one is.
    end: usize,
}

/// A column, and an SQL constant for each row that leaves it to its default.
#[derive(Debug)]
pub struct Supplied<'a> {
    /// The column's name, without quotes.
    pub name: &'a [u8],
    /// The constants, in the order of the rows.
    pub constants: Vec<String>,
}

struct Parser<I: Iterator>(Peekable<I>);

impl<'a, I: Iterator<Item = Token<'a>>> Parser<I> {
    fn word(&mut self, word: &str) -> Option<Token<'a>> {
        self.0.next_if(|token| token.is(word))
    }

    fn name(&mut self) -> Option<Token<'a>> {
        self.0.next_if(|token| name_of(token).is_some())
    }

    /// `read` gets each item's first token, and whether that is all of it.
    fn list<T>(&mut self, mut read: impl FnMut(Token<'a>, bool) -> Option<T>) -> Option<List<T>> {
        self.word("(")?;
        let mut items = Vec::new();
        while items.len() < MAX_COLUMNS {
            let first = self.0.next()?;
            let (mut token, mut depth, mut is_alone) = (first, 0_usize, true);
            let after = loop {
                match token.text {
                    b"(" | b"[" => depth += 1,
                    b")" | b"]" => depth = depth.checked_sub(1)?,
                    _ => {}
                }
                token = self.0.next()?;
                if depth == 0 && token.is_any(&[",", ")"]) {
                    break token;
                }
                is_alone = false;
            };
            items.push(read(first, is_alone)?);
            if after.is(")") {
                return Some(List { items, end: after.start });
            }
        }
        None
    }

    fn rows<T>(
        &mut self,
        mut read: impl FnMut(Token<'a>, bool) -> Option<T>,
    ) -> Option<Vec<List<T>>> {
        self.word("VALUES")?;
        let mut rows = vec![self.list(&mut read)?];
        while self.word(",").is_some() && rows.len() < MAX_ROWS {
            rows.push(self.list(&mut read)?);
        }
        Some(rows)
    }

    /// Items that are a name with casts, so that each row of VALUES gives one row.
    fn select_list(&mut self, select: Token<'a>) -> Option<Vec<Token<'a>>> {
        let (mut previous, mut is_in_type, mut tokens) = (select, false, Vec::new());
        while self.word("FROM").is_none() {
            let token = self.0.next()?;
            let fits = match token.kind {
                Kind::Word | Kind::QuotedName => {
                    name_of(&token).is_some() && !token.is_any(&["DISTINCT", "ALL"])
                }
                Kind::Number => is_in_type,
                _ if token.is("(") => is_in_type || previous.is("CAST"),
                _ => token.is_any(&["::", ",", ".", ")", "[", "]"]),
            };
            (fits && tokens.len() < MAX_SELECTED_TOKENS).then_some(())?;
            is_in_type = token.is_any(&["::", "AS"])
                || (is_in_type && (!token.is(",") || previous.kind == Kind::Number));
            tokens.push(token);
            previous = token;
        }
        Some(tokens)
    }

    /// The arrays must be as long in a replay, so they hold no query and no call. Returns their end.
    fn arrays(&mut self) -> Option<usize> {
        self.word("FROM")?;
        self.word("UNNEST")?;
        let (mut previous, mut is_type, mut depth) = (self.word("(")?, false, 0_usize);
        loop {
            let token = self.0.next()?;
            let is_call = token.is("(") && name_of(&previous).is_some() && !is_type;
            (!is_call && !token.is_any(&["SELECT", "TABLE", "VALUES"])).then_some(())?;
            match token.text {
                b")" if depth == 0 => return Some(token.start),
                b")" => depth -= 1,
                b"(" => depth += 1,
                _ => {}
            }
            is_type = previous.is("::") || token.is("varying");
            previous = token;
        }
    }

    /// The rows must come out in the order in which they stand.
    fn selected(&mut self) -> Option<(Source, Vec<Row>)> {
        let select = self.word("SELECT")?;
        if self.word("*").is_some() {
            return Some((Source::Arrays(self.arrays()?), Vec::new()));
        }
        let items = self.select_list(select)?;
        let items_end = items.last()?.end();
        self.word("(")?;
        let number = |token: Token<'_>| str::from_utf8(token.text).ok()?.parse::<usize>().ok();
        let rows = self.rows(|first, is_alone| Some(number(first).filter(|_| is_alone)))?;
        self.word(")")?;
        self.word("AS");
        let alias = name_of(&self.name()?)?;
        let names = self.list(|first, is_alone| name_of(&first).filter(|_| is_alone))?;
        (!takes_whole_row(&items, &alias, &names.items)).then_some(())?;
        if self.word("ORDER").is_some() {
            self.word("BY")?;
            let by = name_of(&self.name()?)?;
            let at = names.items.iter().position(|name| *name == by)?;
            let counts = |(count, row): (usize, &List<_>)| row.items.get(at) == Some(&Some(count));
            rows.iter().enumerate().all(counts).then_some(())?;
        }
        rows.iter().all(|row| row.items.len() == names.items.len()).then_some(())?;
        let rows = rows.iter().map(|row| List { items: Vec::new(), end: row.end }).collect();
        Some((Source::Selected { items_end, names_end: names.end }, rows))
    }
}

/// Whether a select list uses `alias` other than before one of its columns, as `t::text` and
/// `t.to_json` do. A column that is added to the row would show there.
fn takes_whole_row(items: &[Token<'_>], alias: &[u8], columns: &[Vec<u8>]) -> bool {
    let is_column = |token| name_of(token).is_some_and(|name| columns.contains(&name));
    items.iter().enumerate().any(|(at, token)| {
        name_of(token).as_deref() == Some(alias)
            && !matches!(&items[at..], [_, dot, column, ..] if dot.is(".") && is_column(column))
    })
}

impl Insert {
    /// Reads a statement. `None` for any other form, such as one with WITH, ON CONFLICT or a query of a table.
    pub fn read(statement: &Statement<'_>) -> Option<Self> {
        let mut parser = Parser(statement.tokens().peekable());
        parser.word("INSERT")?;
        parser.word("INTO")?;
        let mut head_end = parser.name()?.end();
        while parser.word(".").or_else(|| parser.word("AS")).is_some() {
            head_end = parser.name()?.end();
        }
        let mut columns = None;
        if parser.0.peek()?.is("(") {
            // `a[1]` and `a.b` name a part of a column, which is no key.
            let list = parser
                .list(|first, is_alone| name_of(&first).map(|name| is_alone.then_some(name)))?;
            head_end = list.end + 1;
            columns = Some(list);
        }
        let has_overriding = parser.word("OVERRIDING").is_some();
        if has_overriding {
            parser.word("SYSTEM")?;
            parser.word("VALUE")?;
        }
        let (source, rows) = if let Some(default) = parser.word("DEFAULT") {
            (Source::DefaultValues(default.start..parser.word("VALUES")?.end()), Vec::new())
        } else if parser.0.peek()?.is("SELECT") && columns.is_some() {
            parser.selected()?
        } else {
            let default = |first: Token<'_>, is_alone: bool| {
                Some((is_alone && first.is("DEFAULT")).then(|| first.start..first.end()))
            };
            (Source::Values, parser.rows(default)?)
        };
        parser.word("RETURNING")?;
        Some(Self { columns, head_end, has_overriding, source, rows })
    }

    /// How many rows it inserts, if the text tells.
    pub fn row_count(&self) -> Option<usize> {
        (!matches!(self.source, Source::Arrays(_))).then(|| self.rows.len().max(1))
    }

    /// Whether this row leaves the column to its default. `table` has its columns in their order.
    pub fn has_default(&self, row: usize, name: &[u8], table: &[&[u8]]) -> bool {
        self.place_of(name, table)
            .is_none_or(|at| self.rows.get(row).is_some_and(|row| row.default(at).is_some()))
    }

    /// Which of each row's items is for this column.
    fn place_of(&self, name: &[u8], table: &[&[u8]]) -> Option<usize> {
        match &self.columns {
            Some(columns) => columns.items.iter().position(|item| item.as_deref() == Some(name)),
            None => table.iter().take(self.width()).position(|column| *column == name),
        }
    }

    fn width(&self) -> usize {
        self.rows.first().map_or(0, |row| row.items.len())
    }

    /// `text`, with these values wherever it leaves their columns to the default.
    pub fn supplying(
        &self,
        text: &[u8],
        table: &[&[u8]],
        supplied: &[Supplied<'_>],
        needs_overriding: bool,
    ) -> Vec<u8> {
        let mut edits = Edits::default();
        let mut added = Vec::new();
        for column in supplied {
            let Some(at) = self.place_of(column.name, table) else {
                added.push(column);
                continue;
            };
            let defaults = self.rows.iter().filter_map(|row| row.default(at));
            edits.0.extend(defaults.zip(column.constants.iter().cloned().map(String::into_bytes)));
        }
        self.add_names(&mut edits, table, &added);
        if needs_overriding && !self.has_overriding {
            edits.insert(self.head_end, " OVERRIDING SYSTEM VALUE ");
        }
        self.add_values(&mut edits, &added);
        edits.apply(text)
    }

    fn add_names(&self, edits: &mut Edits, table: &[&[u8]], added: &[&Supplied<'_>]) {
        let names = added.iter().map(|column| quoted(column.name));
        match &self.columns {
            Some(columns) => {
                for name in names {
                    edits.insert(columns.end, [b", ", &name[..]].concat());
                }
            }
            None => {
                let filled = table.iter().take(self.width()).map(|name| quoted(name));
                let list = filled.chain(names).collect::<Vec<_>>().join(&b", "[..]);
                edits.insert(self.head_end, [b" (", &list[..], b") "].concat());
            }
        }
    }

    fn add_values(&self, edits: &mut Edits, added: &[&Supplied<'_>]) {
        if let Source::DefaultValues(span) = &self.source {
            let row: Vec<_> = added.iter().flat_map(|c| c.constants.first().cloned()).collect();
            edits.0.push((span.clone(), format!("VALUES ({})", row.join(", ")).into_bytes()));
        }
        for (number, column) in added.iter().enumerate() {
            for (row, constant) in self.rows.iter().zip(&column.constants) {
                edits.insert(row.end, format!(", {constant}"));
            }
            match self.source {
                Source::Selected { items_end, names_end } => {
                    for at in [items_end, names_end] {
                        edits.insert(at, format!(", pgretry_kept_{number} "));
                    }
                }
                Source::Arrays(end) => {
                    edits.insert(end, format!(", ARRAY[{}]", column.constants.join(", ")));
                }
                Source::DefaultValues(_) | Source::Values => {}
            }
        }
    }
}

impl Row {
    fn default(&self, at: usize) -> Option<Range<usize>> {
        self.items.get(at)?.clone()
    }
}

fn quoted(name: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = name.split(|byte| *byte == b'"').collect();
    [b"\"", &parts.join(&b"\"\""[..])[..], b"\""].concat()
}

/// Stretches of a text, and what takes their place. Those at one offset keep their order.
#[derive(Default)]
struct Edits(Vec<(Range<usize>, Vec<u8>)>);

impl Edits {
    fn insert(&mut self, at: usize, new: impl Into<Vec<u8>>) {
        self.0.push((at..at, new.into()));
    }

    fn apply(mut self, text: &[u8]) -> Vec<u8> {
        self.0.sort_by_key(|(span, _)| span.start);
        let (mut edited, mut done) = (Vec::new(), 0);
        for (span, new) in self.0 {
            edited.extend(text.get(done..span.start).unwrap_or_default().iter().chain(&new));
            done = span.end;
        }
        edited.extend(text.get(done..).unwrap_or_default());
        edited
    }
}

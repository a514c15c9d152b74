//! The manual's page of figures, on which each table follows a comment that names it.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};

use crate::table::Table;

pub fn read(page: &Path, name: &'static str) -> Result<Table> {
    let text = text_of(page)?;
    Ok(Table::parse(name, &text[place(&text, name)?]))
}

pub fn write(page: &Path, table: &Table) -> Result<()> {
    let mut text = text_of(page)?;
    text.replace_range(place(&text, table.name)?, &table.to_string());
    fs::write(page, text).with_context(|| format!("cannot write {}", page.display()))
}

fn text_of(page: &Path) -> Result<String> {
    fs::read_to_string(page).with_context(|| format!("cannot read {}", page.display()))
}

fn place(text: &str, name: &str) -> Result<Range<usize>> {
    let comment = format!("<!-- table: {name} -->\n");
    let found =
        text.find(&comment).with_context(|| format!("the page lacks {}", comment.trim()))?;
    let start = found + comment.len();
    let rows = text[start..].split_inclusive('\n').take_while(|line| line.starts_with('|'));
    Ok(start..start + rows.map(str::len).sum::<usize>())
}

//! Tables of ratios as bars: a panel for each column.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::table::Table;

const OURS: RGBColor = RGBColor(0x33, 0x67, 0x91);
const OTHERS: RGBColor = RGBColor(0xb8, 0xbe, 0xc4);
const WIDTH: i32 = 980;
const LABELS: i32 = 200;
const ROW: i32 = 24;
/// Room for a title and the columns' names.
const HEAD: i32 = 104;
/// Room for the figure after the longest bar.
const GAP: i32 = 50;

pub struct Section {
    pub title: &'static str,
    pub table: Table,
    /// Which rows are pgretry's.
    pub is_ours: fn(&str) -> bool,
}

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn draw(path: &Path, sections: &[Section]) -> Result<()> {
    let height = sections.iter().map(Section::height).sum::<i32>() + ROW / 2;
    let canvas = SVGBackend::new(path, (WIDTH as u32, height as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut top = 0;
    for section in sections {
        section.draw(&canvas, top)?;
        top += section.height();
    }
    Ok(canvas.present()?)
}

fn ratio(cell: &str) -> Option<f64> {
    cell.split('±').next().filter(|figure| figure.contains('.'))?.parse().ok()
}

impl Section {
    /// Rates and measures of noise are left to the table.
    fn rows(&self) -> impl Iterator<Item = &Vec<String>> {
        let has_ratio = |cells: &[String]| cells.iter().any(|cell| cell.contains('±'));
        self.table.rows.iter().filter(move |cells| has_ratio(cells) && !cells[0].contains("again"))
    }

    fn height(&self) -> i32 {
        HEAD + ROW * self.rows().count() as i32
    }

    fn draw(&self, canvas: &Canvas<'_>, top: i32) -> Result<()> {
        let write = |text: &str, size: i32, side, at| {
            let style = TextStyle::from(("sans-serif", size)).pos(Pos::new(side, VPos::Center));
            canvas.draw_text(text, &style, at)
        };
        write(self.title, 23, HPos::Left, (16, top + 32))?;
        let middle = |row: i32| top + HEAD + row * ROW + ROW / 2;
        for (row, cells) in (0..).zip(self.rows()) {
            write(&cells[0].replace('`', ""), 17, HPos::Right, (LABELS - 12, middle(row)))?;
        }
        let panel = (WIDTH - LABELS) / (self.table.columns.len() as i32 - 1).max(1);
        let longest = self.rows().flatten().filter_map(|cell| ratio(cell)).fold(1.0, f64::max);
        for (column, name) in self.table.columns.iter().enumerate().skip(1) {
            let left = LABELS + panel * (column as i32 - 1);
            let x = |ratio: f64| left + (f64::from(panel - GAP) * ratio / longest) as i32;
            for (line, words) in (0..).zip(name.splitn(2, ", ")) {
                write(words, 15, HPos::Left, (left, top + 70 + 17 * line))?;
            }
            let mark = [(x(1.0), top + HEAD - 3), (x(1.0), top + self.height() + 3)];
            canvas.draw(&PathElement::new(mark, BLACK.mix(0.5)))?;
            for (row, cells) in (0..).zip(self.rows()) {
                let Some(ratio) = cells.get(column).and_then(|cell| ratio(cell)) else { continue };
                let (y, colour) =
                    (middle(row), if (self.is_ours)(&cells[0]) { OURS } else { OTHERS });
                canvas
                    .draw(&Rectangle::new([(left, y - 8), (x(ratio), y + 8)], colour.filled()))?;
                write(&format!("{ratio:.2}"), 15, HPos::Left, (x(ratio.max(1.0)) + 5, y))?;
            }
        }
        Ok(())
    }
}

//! A table of text, for a terminal or a page.

use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct Table {
    pub(crate) title: String,
    pub(crate) columns: &'static [&'static str],
    /// How many of the first columns hold figures, which line up on the right.
    pub(crate) figures: usize,
    pub(crate) rows: Vec<Vec<String>>,
    pub(crate) notes: Vec<String>,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.title))?;
        let head: Vec<_> = self.columns.iter().map(|&column| column.to_owned()).collect();
        let lines = || [&head].into_iter().filter(|_| !self.rows.is_empty()).chain(&self.rows);
        let widths: Vec<_> = (0..head.len())
            .map(|column| lines().map(|row| row[column].chars().count()).max().unwrap_or(0))
            .collect();
        for row in lines() {
            let mut line = String::new();
            for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
                let cell = printable(cell);
                let gap = " ".repeat(width - cell.chars().count());
                let [left, right] = if column < self.figures { [gap, cell] } else { [cell, gap] };
                line += &format!("  {left}{right}");
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

/// Names come from the program, and must not drive the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Nanoseconds, to three digits.
pub(crate) fn time(nanoseconds: u64) -> String {
    let (unit, scale) = [("s", 1e9), ("ms", 1e6), ("us", 1e3)]
        .into_iter()
        .find(|(_, scale)| nanoseconds as f64 >= *scale)
        .unwrap_or(("ns", 1.0));
    match nanoseconds as f64 / scale {
        0.0 => "-".into(),
        value if value >= 100.0 || unit == "ns" => format!("{value:.0} {unit}"),
        value if value >= 10.0 => format!("{value:.1} {unit}"),
        value => format!("{value:.2} {unit}"),
    }
}

pub(crate) fn size(bytes: u64) -> String {
    if bytes == 0 { "-".into() } else { bytesize::ByteSize(bytes).to_string() }
}

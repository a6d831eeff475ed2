//! Aligned text.

use crate::sys::{list, printable, some_of};

/// Lays rows out in columns two spaces apart, under the `headings`, which have spaces between them.
/// An empty cell is shown as `-`.
pub fn table(headings: &str, rows: impl IntoIterator<Item: IntoIterator<Item = String>>) -> String {
    // A device's name must not be able to send control codes to the terminal.
    let shown = |cell: &str| printable(if cell.is_empty() { "-" } else { cell });
    let headings = (!headings.is_empty()).then(|| headings.split(' ').map(shown).collect());
    let rows = rows
        .into_iter()
        .map(|row| row.into_iter().map(|cell| shown(&cell)).collect());
    let rows: Vec<Vec<String>> = headings.into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len))
        .filter_map(width)
        .collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end_matches(' ').to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A list for a cell. A long one would push the table off the terminal; the JSON has it whole.
pub fn short_list(names: &[String]) -> String {
    match names.len() {
        ..=2 => list(names),
        _ => some_of(names, 1),
    }
}

//! Tables and paragraphs that fit a terminal's width.

use std::borrow::Cow;
use std::env;
use std::io::{self, IsTerminal};

use gpu_affinity_core::sys::printable;

/// How text stands out, as the parameters of an ANSI escape.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Style(&'static str);

impl Style {
    /// No emphasis.
    pub const PLAIN: Self = Self("");
    /// A heading.
    pub const BOLD: Self = Self("1");
    /// Of little interest.
    pub const FAINT: Self = Self("2");
    /// A near path.
    pub const GREEN: Self = Self("32");
    /// A path that is less near, or a port that is not in use.
    pub const YELLOW: Self = Self("33");
    /// An NVLink or xGMI path.
    pub const CYAN: Self = Self("36");
}

/// A table's cell.
pub type Cell<'a> = (Cow<'a, str>, Style);

/// Text being laid out.
pub struct Page {
    /// The text so far.
    pub text: String,
    /// The most characters in a line.
    pub width: usize,
    colour: bool,
}

impl Page {
    /// A page for stdout: `COLUMNS` wide, else as wide as the terminal, else 80.
    pub fn for_stdout() -> Self {
        let asked = env::var("COLUMNS")
            .ok()
            .and_then(|columns| columns.parse().ok());
        let measured = || terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0);
        let declined = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self {
            text: String::new(),
            width: asked.or_else(measured).map_or(80, usize::from).max(40),
            colour: io::stdout().is_terminal() && !declined,
        }
    }

    /// Leaves a blank line after what there is.
    pub fn gap(&mut self) {
        if !self.text.is_empty() {
            self.text.push('\n');
        }
    }

    /// Adds a table whose cells are at hand.
    pub fn table(&mut self, head: &[String], rows: &[Vec<Cell>]) {
        self.grid(head, rows.len(), |row, column| {
            let (text, style) = &rows[row][column];
            (Cow::Borrowed(text), *style)
        });
    }

    /// Adds a table, asking for each cell when it is needed. Columns that do not fit continue in a
    /// further block, which repeats the first column.
    pub fn grid<'a>(
        &mut self,
        head: &'a [String],
        rows: usize,
        cell: impl Fn(usize, usize) -> Cell<'a>,
    ) {
        if rows == 0 {
            return;
        }
        let width = |(column, title): (usize, &String)| {
            let cells = (0..rows).map(|row| cell(row, column).0.chars().count());
            cells.fold(title.chars().count(), usize::max)
        };
        let widths: Vec<usize> = head.iter().enumerate().map(width).collect();
        let mut next = 1;
        while next < head.len() {
            let mut columns = vec![0, next];
            let mut used = widths[0] + 2 + widths[next];
            next += 1;
            while widths
                .get(next)
                .is_some_and(|width| used + 2 + width <= self.width)
            {
                used += 2 + widths[next];
                columns.push(next);
                next += 1;
            }
            self.gap();
            let heading = |&at: &usize| ((Cow::from(&head[at]), Style::BOLD), widths[at]);
            self.row(columns.iter().map(heading));
            for row in 0..rows {
                self.row(columns.iter().map(|&at| (cell(row, at), widths[at])));
            }
        }
    }

    /// Adds a paragraph, indenting all lines but the first.
    pub fn paragraph(&mut self, text: &str) {
        for (number, line) in wrap(text, self.width - 2).into_iter().enumerate() {
            let indent = if number > 0 { "  " } else { "" };
            self.row([((format!("{indent}{line}").into(), Style::PLAIN), 0)].into_iter());
        }
    }

    fn row<'a>(&mut self, cells: impl Iterator<Item = (Cell<'a>, usize)>) {
        for ((text, style), width) in cells {
            // A device's name must not be able to send escape sequences to the terminal.
            let safe = if text.bytes().all(|byte| byte.is_ascii_graphic()) {
                text
            } else {
                printable(&text).into()
            };
            if self.colour && style != Style::PLAIN {
                self.text += &format!("\x1b[{}m{safe}\x1b[0m", style.0);
            } else {
                self.text += &safe;
            }
            self.text.extend(std::iter::repeat_n(
                ' ',
                (width + 2).saturating_sub(safe.chars().count()),
            ));
        }
        self.text.truncate(self.text.trim_end_matches(' ').len());
        self.text.push('\n');
    }
}

/// Breaks text into lines after spaces and commas.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_inclusive([' ', ',']) {
        match lines.last_mut() {
            Some(line)
                if word == " "
                    || line.chars().count() + word.trim_end().chars().count() <= width =>
            {
                line.push_str(word)
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

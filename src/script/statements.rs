//! Cuts a script into lines, and a line into statements of words.
//!
//! This is looser than any language's grammar. Each line stands alone, so that a stray quote or a
//! here-document cannot hide the rest of the file.

/// The placeholder in a word for the output of a command, which is not known.
pub(super) const UNKNOWN: &str = "$?";

/// At most this many characters of a value or of a call's arguments are looked at.
const VALUE_CHARACTERS: usize = 256;

/// How a text is cut into words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    Shell,
    /// Python, Perl and the like, whose commands are strings or lists of strings.
    Program,
}

/// A file's text. Python also takes a carriage return alone for the end of a line.
pub(super) fn decode(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    if text.contains('\n') {
        text.into()
    } else {
        text.replace('\r', "\n")
    }
}

/// The lines that hold code, with their numbers. A line that ends in a backslash is joined to the
/// next, as is one that ends within a program's list of arguments. Docstrings are left out.
pub(super) fn lines(text: &str, syntax: Syntax) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continues = false;
    let mut docstrings = Docstrings::default();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let previous = lines.last().map_or("", |(_, line)| line);
        if syntax == Syntax::Program && docstrings.hold(line, previous) {
            continue;
        }
        let code = without_comment(line).trim_end();
        let part = code.strip_suffix('\\');
        match lines.last_mut() {
            Some((_, line)) if continues => line.push_str(part.unwrap_or(code)),
            _ if code.is_empty() => {}
            _ => lines.push((number, part.unwrap_or(code).into())),
        }
        continues =
            part.is_some() || (syntax == Syntax::Program && code.ends_with(['(', '[', ',']));
    }
    lines
}

/// The triple-quoted string that is open, and whether it is a statement of its own.
#[derive(Default)]
struct Docstrings(Option<(&'static str, bool)>);

impl Docstrings {
    /// Whether the next line of a file is part of a docstring.
    fn hold(&mut self, line: &str, previous: &str) -> bool {
        let opened = || {
            let quotes = ["\"\"\"", "\'\'\'"]
                .into_iter()
                .find(|it| line.contains(it))?;
            let starts = line
                .trim_start()
                .trim_start_matches('r')
                .starts_with(quotes);
            Some((
                quotes,
                starts && !previous.ends_with(['(', '[', ',', '=', '+']),
            ))
        };
        let Some((quotes, is_docstring)) = self.0.or_else(opened) else {
            return false;
        };
        let was_open = self.0.is_some();
        let has_even_quotes = line.matches(quotes).count().is_multiple_of(2);
        let stays_open = if was_open {
            has_even_quotes
        } else {
            !has_even_quotes
        };
        self.0 = stays_open.then_some((quotes, is_docstring));
        is_docstring
    }
}

fn without_comment(line: &str) -> &str {
    let mut quote = None;
    let mut previous = ' ';
    for (at, c) in line.char_indices() {
        match c {
            _ if previous == '\\' => {}
            '#' if quote.is_none() && (previous.is_whitespace() || previous == ';') => {
                return &line[..at];
            }
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        previous = c;
    }
    line
}

/// One line's statements, with their quotes removed and without the files that they write to. A
/// command in `$(...)` or backticks comes before the statement that holds it.
pub(super) fn statements(line: &str, syntax: Syntax) -> Vec<Vec<String>> {
    let mut done = Vec::new();
    let mut outer = Vec::new();
    let mut open = Statement::default();
    let mut chars = line.chars().peekable();
    while let Some(c) = chars.next() {
        let expands = syntax == Syntax::Shell && open.quote != Some('\'');
        let closes = open.closer == Some(c) && open.quote.is_none() && open.parentheses == 0;
        match c {
            // A quoted `\n` is a newline, as `printf` reads it.
            '\\' if open.quote.is_some() && chars.next_if_eq(&'n').is_some() => {
                open.word.push('\n')
            }
            '\\' if open.quote != Some('\'') => open.word.extend(chars.next()),
            _ if closes => {
                open.end(&mut done);
                open = outer.pop().unwrap_or_default();
                open.word.push_str(UNKNOWN);
            }
            '$' | '`' if expands && (c == '`' || chars.next_if_eq(&'(').is_some()) => {
                let inner = Statement {
                    closer: Some(if c == '`' { c } else { ')' }),
                    ..Statement::default()
                };
                outer.push(std::mem::replace(&mut open, inner));
            }
            '"' | '\'' if open.quote.is_none_or(|quote| quote == c) => {
                open.quote = open.quote.xor(Some(c));
                if syntax == Syntax::Program {
                    open.end_word();
                }
            }
            _ if open.quote.is_some() => open.word.push(c),
            '>' if syntax == Syntax::Shell => {
                while chars.next_if(|next| matches!(next, '>' | '&')).is_some() {}
                // A single character before `>` is a file descriptor, as in `2>`.
                if open.word.len() == 1 {
                    open.word.clear();
                }
                open.end_word();
                open.skips_word = true;
            }
            ';' | '&' | '|' | '(' | ')' => {
                if c == '(' {
                    open.parentheses += 1;
                } else if c == ')' {
                    open.parentheses = open.parentheses.saturating_sub(1);
                }
                // A call inside a list of arguments does not end the list.
                match syntax {
                    Syntax::Shell => open.end(&mut done),
                    Syntax::Program => open.end_word(),
                }
            }
            '[' | ']' | ',' if syntax == Syntax::Program => open.end_word(),
            _ if c.is_whitespace() || c == '<' => open.end_word(),
            _ => open.word.push(c),
        }
    }
    open.end(&mut done);
    for unclosed in outer.iter_mut().rev() {
        unclosed.end(&mut done);
    }
    done
}

/// The value, or the list in brackets, that a text starts with.
pub(super) fn expression(text: &str, syntax: Syntax) -> &str {
    let mut depth = 0;
    let mut in_backticks = false;
    for (count, (at, c)) in text.char_indices().enumerate() {
        let separates = ";,&|".contains(c) || (syntax == Syntax::Shell && c.is_whitespace());
        match c {
            _ if count == VALUE_CHARACTERS => return &text[..at],
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' if depth > 0 => depth -= 1,
            '`' => in_backticks = !in_backticks,
            _ if separates && depth == 0 && !in_backticks => return &text[..at],
            _ => {}
        }
    }
    text
}

/// The outermost commands in `$(...)` or backticks, each with the rest of its word.
pub(super) fn substitutions(mut line: &str) -> Vec<&str> {
    let mut found = Vec::new();
    while let Some(start) = line.find(['$', '`']) {
        line = &line[start..];
        let mut length = 1;
        if line.starts_with("$(") || line.starts_with('`') {
            let command = expression(line, Syntax::Shell);
            length = command.len();
            found.push(command);
        }
        line = &line[length..];
    }
    found
}

/// A statement that is being read.
#[derive(Default)]
struct Statement {
    words: Vec<String>,
    word: String,
    quote: Option<char>,
    /// The character that ends this statement, if it is inside another.
    closer: Option<char>,
    parentheses: usize,
    /// Whether the next word is the target of a redirection, and so is left out.
    skips_word: bool,
}

impl Statement {
    fn end_word(&mut self) {
        let word = std::mem::take(&mut self.word);
        if !word.is_empty() && !std::mem::take(&mut self.skips_word) {
            self.words.push(word);
        }
    }

    fn end(&mut self, done: &mut Vec<Vec<String>>) {
        self.end_word();
        self.skips_word = false;
        if !self.words.is_empty() {
            done.push(std::mem::take(&mut self.words));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_cut_as_the_shell_cuts_them() {
        for (line, expected) in [
            ("a 'b c' \"$d\"/e; f|g", "a,b c,$d/e;f;g"),
            ("a -C $((4*r))-$((4*r+3)) b", "4*r;4*r+3;a,-C,$?-$?,b"),
            ("a \"$(b \"c\")/d\" `e`", "b,c;e;a,$?/d,$?"),
            ("a 2>/dev/null b >&2 >> c <d", "a,b,d"),
            ("a '$(b)' c\\ d \"e", "a,$(b),c d,e"),
        ] {
            let cut = statements(line, Syntax::Shell).into_iter();
            let cut: Vec<String> = cut.map(|words| words.join(",")).collect();
            assert_eq!(cut.join(";"), expected, "{line}");
        }
    }

    #[test]
    fn comments_go_and_continued_lines_are_joined() {
        let text = "\u{feff}#!/bin/sh\r\n\r\na \\\r\n b # c\r\nd \"e #f\" ${#g} $#\r\n";
        let expected = [(3, "a  b".into()), (5, "d \"e #f\" ${#g} $#".into())];
        assert_eq!(lines(text, Syntax::Shell), expected);
    }
}

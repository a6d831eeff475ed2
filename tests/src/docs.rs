//! Reads the project's own pages, so that tests can run what they show.

use std::fs;
use std::path::{Path, PathBuf};

/// The root of the source tree.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("tests/ is one level down")
}

/// A Markdown page.
#[derive(Debug)]
pub struct Page {
    /// Where it is.
    pub path: PathBuf,
    /// Its lines outside code blocks.
    pub prose: String,
    /// Its code blocks.
    pub blocks: Vec<Block>,
}

/// A fenced code block.
#[derive(Debug, Default)]
pub struct Block {
    /// The page and line, for messages.
    pub place: String,
    /// The last heading before it.
    pub heading: String,
    /// The text of a comment on the line before it.
    pub marker: String,
    /// The word after the fence.
    pub language: String,
    /// Its lines.
    pub text: String,
}

/// Every page at the root and in `docs/`.
pub fn pages() -> Vec<Page> {
    let entries = [workspace().to_owned(), workspace().join("docs")].map(fs::read_dir);
    let paths = entries
        .into_iter()
        .flatten()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    paths
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .map(page)
        .collect()
}

/// One page, by its path from the root.
pub fn page(path: impl AsRef<Path>) -> Page {
    let path = workspace().join(path);
    let text = fs::read_to_string(&path).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
    let (mut prose, mut blocks) = (String::new(), Vec::new());
    let (mut heading, mut marker) = ("", "");
    let mut lines = (1..).zip(text.lines());
    while let Some((number, line)) = lines.next() {
        if let Some((indent, language)) = line.split_once("```").filter(|it| it.0.trim().is_empty())
        {
            let inside = lines
                .by_ref()
                .map(|(_, line)| line)
                .take_while(|line| line.trim() != "```");
            blocks.push(Block {
                place: format!("{}:{number}", path.display()),
                heading: heading.into(),
                marker: marker.into(),
                language: language.into(),
                text: inside
                    .map(|line| line.strip_prefix(indent).unwrap_or(line).to_owned() + "\n")
                    .collect(),
            });
        } else {
            prose += &format!("{line}\n");
        }
        if line.starts_with('#') {
            heading = line.trim_start_matches(['#', ' ']);
        }
        marker = line
            .trim()
            .strip_prefix("<!-- ")
            .and_then(|it| it.strip_suffix(" -->"))
            .unwrap_or("");
    }
    Page {
        path,
        prose,
        blocks,
    }
}

impl Block {
    /// A `console` block's commands, each with the output shown for it.
    pub fn transcript(&self) -> Vec<(String, String)> {
        let mut steps: Vec<(String, String)> = Vec::new();
        for line in self.text.lines() {
            match (line.strip_prefix("$ "), steps.last_mut()) {
                (Some(command), _) => steps.push((command.into(), String::new())),
                (None, Some((command, _))) if command.ends_with('\\') => {
                    *command += &format!("\n{line}")
                }
                (None, Some((_, output))) => *output += &format!("{line}\n"),
                (None, None) => panic!("{}: output before any `$ command`", self.place),
            }
        }
        steps
    }

    /// Runs each command through `run`, and panics unless it prints what the page shows.
    pub fn replay(&self, mut run: impl FnMut(&str) -> String) {
        for (command, shown) in self.transcript() {
            let printed = run(&command);
            assert!(
                shows(&shown, &printed),
                "{}: `{command}` printed:\n{printed}",
                self.place
            );
        }
    }
}

/// Whether a sample is this output. A line of `...` stands for any lines.
pub fn shows(sample: &str, output: &str) -> bool {
    fn lines(text: &str) -> Vec<&str> {
        text.trim_end().lines().map(str::trim_end).collect()
    }
    fn same(sample: &[&str], output: &[&str]) -> bool {
        match sample.split_first() {
            None => output.is_empty(),
            Some((first, rest)) if first.trim() == "..." => {
                (0..=output.len()).any(|skipped| same(rest, &output[skipped..]))
            }
            Some((first, rest)) => output.first() == Some(first) && same(rest, &output[1..]),
        }
    }
    same(&lines(sample), &lines(output))
}

#[test]
fn a_sample_must_have_every_line_that_it_does_not_elide() {
    assert!(shows("a\n...\nd\n", "a\nb\nc\nd\n"));
    assert!(!shows("a\nd\n", "a\nb\nd\n"));
    assert!(!shows("a\n...\nd\n", "a\nb\n"));
    assert!(!shows("a\n", "a\nb\n"));
}

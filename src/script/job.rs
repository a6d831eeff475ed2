//! The srun lines of a job script, for `plan`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::commands::{self, program, syntax_by_head, syntax_by_name};
use super::files::{Entry, ScriptFiles};
use super::search::{Command, LIMITS};
use super::statements::{Syntax, decode, lines, statements};
use super::variables::{Variables, assignment};
use crate::sys::Env;

/// The job script is looked for among this many first words of a command, as in `bash -l job.sh`.
const FIRST_WORDS: usize = 8;
/// A quote or a parenthesis that is still open after this many lines is taken for a stray character.
const MOST_JOINED: usize = 200;

/// A shell script that has `#SBATCH` lines or runs srun.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobScript {
    /// Its name and its arguments.
    pub words: Vec<String>,
    /// Its own srun lines. Those of the scripts that it runs are not among them.
    pub sruns: Vec<SrunLine>,
}

/// One srun of a job script.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SrunLine {
    /// The number of its first line.
    pub line: usize,
    /// `srun` and its arguments. A variable whose value is not known keeps its dollar sign.
    pub words: Vec<String>,
    /// The directory that it runs in.
    pub directory: PathBuf,
    /// The variables that the script has set by then.
    pub assigned: Env,
}

impl JobScript {
    /// The job script that a command runs, if it runs one.
    pub fn find(command: Command, files: &dyn ScriptFiles) -> Option<Self> {
        let mut first = command.words.iter().enumerate().take(FIRST_WORDS);
        first.find_map(|(at, name)| {
            let text = shell_text(&command.directory.join(name), files)?;
            let sruns = sruns(&text, command);
            let is_submitted = text.lines().any(|line| line.starts_with("#SBATCH"));
            (is_submitted || !sruns.is_empty()).then(|| Self {
                words: command.words[at..].to_vec(),
                sruns,
            })
        })
    }
}

fn shell_text(path: &Path, files: &dyn ScriptFiles) -> Option<String> {
    let Entry::File { bytes, .. } = files.entry(path)? else {
        return None;
    };
    if bytes > LIMITS.bytes as u64 {
        return None;
    }
    let text = decode(&files.read(path, LIMITS.bytes)?);
    let syntax = syntax_by_head(&text).or(syntax_by_name(&path.to_string_lossy()));
    (syntax == Some(Syntax::Shell)).then_some(text)
}

fn sruns(text: &str, start: Command) -> Vec<SrunLine> {
    let mut variables = Variables::new(start.env, LIMITS.bytes);
    let mut found = Vec::new();
    let mut directory = start.directory.to_owned();
    for (number, line) in whole_lines(text) {
        // `NAME=(a b)` is cut into two statements.
        let mut array: Option<String> = None;
        for words in statements(&line, Syntax::Shell) {
            let words = variables.expand_all(&words);
            if let Some(start) = array.take() {
                variables.assign(&format!("{start} {}", words.join(" ")));
                continue;
            }
            let (before, command) = words.split_at(commands::command(&words));
            for word in before.iter().filter(|word| assignment(word).is_some()) {
                if word.ends_with('=') && line.contains(&format!("{word}(")) {
                    array = Some(word.clone());
                } else {
                    variables.assign(word);
                }
            }
            match command {
                [cd, to] if cd == "cd" && !to.contains('$') => directory.push(to),
                [name, ..]
                    if program(name) == "srun"
                        && commands::inert_arguments(&words, Syntax::Shell).is_none() =>
                {
                    found.push(SrunLine {
                        line: number,
                        words: command.to_vec(),
                        directory: directory.clone(),
                        assigned: variables.assigned.clone(),
                    });
                }
                _ => {}
            }
        }
    }
    found
}

/// The script's lines. An assignment or an srun that spans lines inside quotes or an array is joined into one.
fn whole_lines(text: &str) -> Vec<(usize, String)> {
    let lines = lines(text, Syntax::Shell);
    let mut whole = Vec::new();
    let mut at = 0;
    while let Some((number, line)) = lines.get(at) {
        let mut count = 1;
        if line.contains('=') || line.contains("srun") {
            let mut nesting = Nesting::default();
            let mut rest = lines[at..].iter().take(MOST_JOINED);
            count += rest
                .position(|(_, line)| nesting.ends_in(line))
                .unwrap_or(0);
        }
        let parts = Vec::from_iter(lines[at..at + count].iter().map(|(_, line)| line.as_str()));
        whole.push((*number, parts.join("\n")));
        at += count;
    }
    whole
}

/// The quote and the parentheses that are open.
#[derive(Default)]
struct Nesting {
    quote: Option<char>,
    parentheses: usize,
}

impl Nesting {
    /// Reads one more line. True if nothing is open at its end.
    fn ends_in(&mut self, line: &str) -> bool {
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            match (c, self.quote) {
                ('\\', None | Some('"')) => {
                    chars.next();
                }
                ('"' | '\'', None) => self.quote = Some(c),
                (_, Some(quote)) if c == quote => self.quote = None,
                ('(', None) => self.parentheses += 1,
                (')', None) => self.parentheses = self.parentheses.saturating_sub(1),
                _ => {}
            }
        }
        self.quote.is_none() && self.parentheses == 0
    }
}

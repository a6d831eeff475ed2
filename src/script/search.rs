//! Follows a command line into the scripts that it names, as the shell would find them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::binders::{self, Effect, Statement};
use super::commands::{self, Source, is_quoted_command, known_end, syntax_by_head, syntax_by_name};
use super::files::{Entry, ScriptFiles};
use super::finding::{CommandSigns, SignKind};
use super::signs::{self, FoundSign};
use super::statements::{Syntax, UNKNOWN, decode, lines, statements, substitutions};
use super::variables::{OUR_CPUS, Variables, assignment, is_in_a_name};
use crate::sys::Env;

/// How far a search goes. A step that would take it further is unread.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Scripts within scripts.
    pub depth: usize,
    /// Scripts in all.
    pub scripts: usize,
    /// Bytes of all the scripts together, and of the command line.
    pub bytes: usize,
    /// Paths that are looked up.
    pub lookups: usize,
    /// Words between two options that are looked up as programs. The rest are taken for values,
    /// and the step is not unread for that.
    pub option_values: usize,
}

/// The limits of every search.
pub const LIMITS: Limits = Limits {
    depth: 8,
    scripts: 64,
    bytes: 1 << 20,
    lookups: 2048,
    option_values: 16,
};

/// Enough of a file to tell a script from a binary.
const HEAD_BYTES: usize = 256;
/// An executable text without `#!` is taken for data if it is longer than this.
const BARE_SCRIPT_BYTES: u64 = 64 << 10;
/// How deep quoted commands may nest.
const MOST_QUOTING: usize = 4;
/// The most directories that a relative path is tried in, and the most entries of `PYTHONPATH`.
const MOST_DIRECTORIES: usize = 8;
/// Linux's limit.
const PATH_BYTES: usize = 4096;
/// Where programs are under `--export=NONE`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// What a step runs.
#[derive(Debug, Clone, Copy)]
pub struct Command<'a> {
    /// The program and its arguments.
    pub words: &'a [String],
    /// The directory that it starts in.
    pub directory: &'a Path,
    /// The variables that it starts with.
    pub env: &'a Env,
}

/// The signs in a command line and in the scripts that it leads to.
pub fn scan(command: Command, files: &dyn ScriptFiles) -> CommandSigns {
    let mut search = Search {
        files,
        variables: Variables::new(command.env, LIMITS.bytes),
        directories: vec![command.directory.into()],
        finding: CommandSigns::default(),
        followed: BTreeSet::new(),
        searched: BTreeSet::new(),
        absent: BTreeSet::new(),
        left: LIMITS,
    };
    let bytes = command.words.iter().map(|word| word.len() + 1).sum();
    if search.spend(|left| &mut left.bytes, bytes) {
        let at = Position {
            place: None,
            syntax: Syntax::Shell,
            quoting: 0,
            effect: Effect::Runs,
        };
        for (_, line) in command.words.iter().flat_map(|word| lines(word, at.syntax)) {
            search.note_line(&line, at);
        }
        search.statement(command.words, at.syntax, at);
    }
    search.finding
}

/// The signs in a command line alone.
pub fn scan_words(words: &[String]) -> CommandSigns {
    struct NoFiles;
    impl ScriptFiles for NoFiles {
        fn entry(&self, _: &Path) -> Option<Entry> {
            None
        }

        fn read(&self, _: &Path, _: usize) -> Option<Vec<u8>> {
            None
        }
    }
    let command = Command {
        words,
        directory: Path::new("/"),
        env: &Env::from([("PATH".into(), String::new())]),
    };
    scan(command, &NoFiles)
}

/// The state of one search.
struct Search<'a> {
    files: &'a dyn ScriptFiles,
    variables: Variables<'a>,
    /// Where a relative path may start: the step's directory, the scripts' own, and those of `cd`.
    directories: Vec<PathBuf>,
    finding: CommandSigns,
    /// The names that were looked up since the directories or `PATH` last changed.
    followed: BTreeSet<(String, WordRole)>,
    searched: BTreeSet<PathBuf>,
    /// The paths at which there is nothing.
    absent: BTreeSet<OsString>,
    /// What is left of each limit.
    left: Limits,
}

/// Where in the searched text a statement is.
#[derive(Clone, Copy)]
struct Position<'a> {
    /// The script and the line. `None` on the command line.
    place: Option<(&'a str, usize)>,
    /// The syntax of the file.
    syntax: Syntax,
    /// How many quoted strings it is inside.
    quoting: usize,
    /// What becomes of the words of the innermost quoted string.
    effect: Effect,
}

/// How sure it is that a word names something that runs, from the least sure to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WordRole {
    /// A bare word between two options, which is hardly ever a program.
    OptionValue,
    /// An argument, which is searched if its file looks like a script.
    Argument,
    /// A word that is run, so any text file that it names is a script.
    Run,
    /// A word that is run from the command line itself. If its file is missing, the step is unread.
    Needed,
}

impl Search<'_> {
    fn note(&mut self, seen: Vec<FoundSign>, at: Position) {
        for (kind, what) in seen {
            if self.finding.get(kind).is_none() {
                self.finding.add(kind, &what, at.place);
                self.files.keep(&self.finding);
            }
        }
    }

    fn unread(&mut self, why: &str) {
        self.finding.add(SignKind::Unread, why, None);
    }

    /// Takes `amount` from one of the limits. If too little is left, marks the step unread and returns false.
    fn spend(&mut self, limit: fn(&mut Limits) -> &mut usize, amount: usize) -> bool {
        let left = limit(&mut self.left);
        let has_enough = *left >= amount;
        *left = left.saturating_sub(amount);
        if !has_enough {
            self.unread("its scripts are too long or too many to read");
        }
        has_enough
    }

    /// Notes the signs in a line's text, and which variables it computes from the plugin's.
    fn note_line(&mut self, line: &str, at: Position) {
        let (name, rest) = line.trim_start().split_once('=').unwrap_or_default();
        let name = name.trim_end();
        let is_a_name = !name.is_empty() && name.chars().all(is_in_a_name);
        if at.syntax == Syntax::Program && is_a_name {
            self.variables.derive(name, &rest.replace(' ', ","));
        } else if at.syntax == Syntax::Shell && self.variables.uses_ours(line) {
            for words in self.statements(line, at.syntax) {
                let assignments = words[..commands::command(&words)].iter();
                for (name, value) in assignments.filter_map(|word| assignment(word)) {
                    self.variables.derive(name, value);
                }
            }
        }
        self.note(signs::in_line(line, at.syntax, &self.variables), at);
    }

    /// A line's statements. If every command in the line's `$(...)` uses one of the plugin's variables, their output
    /// is taken to come from the plugin too.
    fn statements(&self, line: &str, syntax: Syntax) -> Vec<Vec<String>> {
        let mut all = statements(line, syntax);
        let commands = substitutions(line);
        if !commands.is_empty() && commands.iter().all(|it| self.variables.uses_ours(it)) {
            for word in all
                .iter_mut()
                .flatten()
                .filter(|word| word.contains(UNKNOWN))
            {
                *word = word.replace(UNKNOWN, &format!("${{{}}}", OUR_CPUS[0]));
            }
        }
        all
    }

    fn line(&mut self, line: &str, syntax: Syntax, at: Position) {
        for words in self.statements(line, syntax) {
            let words = match syntax {
                Syntax::Shell => self.variables.expand_all(&words),
                Syntax::Program => binders::without_variables(words, line),
            };
            self.statement(&words, syntax, at);
        }
    }

    /// `syntax` is the statement's own, which in a quoted string need not be the file's.
    fn statement(&mut self, words: &[String], syntax: Syntax, at: Position) {
        let inert = commands::inert_arguments(words, syntax);
        let statement = Statement {
            words: inert.unwrap_or(words),
            syntax,
            effect: if inert.is_some() {
                Effect::Prints
            } else {
                at.effect
            },
        };
        self.note(statement.signs(&self.variables), at);

        let command = commands::command(words);
        if let [cd, .., to] = &words[command..]
            && ["cd", "pushd"].contains(&cd.as_str())
            && self.spend(|left| &mut left.lookups, 1)
        {
            for from in self.directories.clone() {
                self.add_directory(from.join(known_end(to)).components().collect());
            }
        }
        for (position, word) in words.iter().enumerate() {
            let is_assignment = position < command && assignment(word).is_some();
            let follows_c = position > 0 && commands::takes_command(&words[position - 1]);
            if (follows_c || is_quoted_command(word)) && at.quoting < MOST_QUOTING {
                let effect = match statement.effect {
                    Effect::Runs if is_assignment && at.syntax == Syntax::Shell => Effect::Stores,
                    other => other,
                };
                self.quoted(word, Position { effect, ..at });
            }
            if is_assignment && statement.effect != Effect::Prints {
                self.assign(word);
            }
        }
        if statement.effect != Effect::Prints {
            self.follow_words(words, command, at);
        }
    }

    /// Follows each word of a statement that may name something to run.
    fn follow_words(&mut self, words: &[String], command: usize, at: Position) {
        let is_command_line = at.place.is_none() && at.quoting == 0;
        let source = commands::source(&words[command..]);
        if is_command_line && source == Some(Source::Input) {
            let name = &words[command];
            self.unread(&format!("{name} reads its commands from its input"));
        }
        // A profiler or a launcher may run any of its arguments. A Python program takes options.
        let mut takes_commands = at.syntax == Syntax::Shell;
        for (position, word) in words.iter().enumerate() {
            let is_keyword = position < command && !word.contains(['/', '=']);
            if is_keyword {
                continue;
            }
            let previous = words[..position].last().map_or("", String::as_str);
            let is_run = position.checked_sub(command).is_some_and(|after| {
                takes_commands && (after == 0 || source == Some(Source::Script(after)))
            });
            let is_script = syntax_by_name(word).is_some();
            let is_whole = !word.contains('=') && !is_quoted_command(word);
            if is_command_line && (is_run || (is_script && is_whole)) {
                self.follow(word, WordRole::Needed);
            } else if is_run {
                self.follow(word, WordRole::Run);
            } else if is_script || takes_commands {
                if let Some(module) = commands::module(previous, word) {
                    self.follow_module(module);
                }
                let next = words.get(position + 1).map_or("", String::as_str);
                let is_value =
                    word.starts_with('-') || (previous.starts_with('-') && next.starts_with('-'));
                let value = word.split_once('=').map_or(&word[..], |(_, value)| value);
                let role = if is_value && !is_script && !value.contains('/') {
                    WordRole::OptionValue
                } else {
                    WordRole::Argument
                };
                self.follow(value, role);
            }
            if position >= command && word.ends_with(".py") {
                takes_commands = false;
            }
        }
    }

    /// Searches the file that `python -m` would run.
    fn follow_module(&mut self, module: &str) {
        let path = module.replace('.', "/");
        let roots = format!(".:{}", self.variables.get("PYTHONPATH").unwrap_or(""));
        for root in roots
            .split(':')
            .filter(|root| !root.is_empty())
            .take(MOST_DIRECTORIES)
        {
            self.follow(&format!("{root}/{path}.py"), WordRole::Argument);
            self.follow(&format!("{root}/{path}/__main__.py"), WordRole::Argument);
        }
    }

    /// Searches a quoted string as shell commands.
    fn quoted(&mut self, text: &str, at: Position) {
        let inside = Position {
            quoting: at.quoting + 1,
            ..at
        };
        for (_, line) in lines(text, Syntax::Shell) {
            self.line(&line, Syntax::Shell, inside);
        }
    }

    fn assign(&mut self, word: &str) {
        self.variables.assign(word);
        if assignment(word).is_some_and(|(name, _)| name == "PATH") {
            self.followed.clear();
        }
    }

    fn add_directory(&mut self, directory: PathBuf) {
        let is_known = |known: &PathBuf| known.as_os_str() == directory.as_os_str();
        if self.directories.iter().any(is_known) || directory.as_os_str().len() > PATH_BYTES {
            return;
        }
        if self.directories.len() == MOST_DIRECTORIES {
            self.directories.remove(1);
        }
        self.directories.push(directory);
        self.followed.clear();
    }

    /// Searches each script that a word may name: the first on the `PATH`, and any in a directory
    /// that the shell may be in.
    fn follow(&mut self, word: &str, role: WordRole) {
        let name = known_end(word);
        let is_a_name = name.len() <= PATH_BYTES
            && (name.contains(char::is_alphabetic) || role > WordRole::Argument)
            && !name.is_empty()
            && !name.starts_with('-')
            && (role == WordRole::Needed || name.contains('/') || !is_quoted_command(name));
        let is_new = is_a_name && self.followed.insert((name.into(), role));
        let is_spared = role == WordRole::OptionValue && self.left.option_values == 0;
        if !is_new || is_spared || !self.spend(|left| &mut left.lookups, 1) {
            return;
        }
        if role == WordRole::OptionValue {
            self.left.option_values -= 1;
        }
        self.follow_function(name);
        let mut found = Vec::new();
        if !name.contains('/') {
            let path = String::from(self.variables.get("PATH").unwrap_or(DEFAULT_PATH));
            let start = self.directories[0].clone();
            let mut known = path.split(':').filter(|bin| !bin.contains('$'));
            found.extend(known.find_map(|bin| self.file(&start.join(bin).join(name), role)));
        }
        let paths: BTreeSet<PathBuf> = self.directories.iter().map(|it| it.join(name)).collect();
        found.extend(paths.iter().filter_map(|path| self.file(path, role)));
        if role == WordRole::Needed && !found.contains(&true) {
            let verb = if found.is_empty() { "found" } else { "read" };
            self.unread(&format!("{word} cannot be {verb}"));
        }
    }

    /// Searches a function that bash has exported, in the variable that carries it.
    fn follow_function(&mut self, name: &str) {
        let variable = format!("BASH_FUNC_{name}%%");
        if let Some(body) = self.variables.get(&variable).map(String::from)
            && self.searched.insert(variable.into())
            && self.spend(|left| &mut left.bytes, body.len())
        {
            self.text(&format!("the function {name}"), &body, Syntax::Shell);
        }
    }

    /// Searches a file if it is a script. Returns `None` if there is no such file, and false if it cannot be read.
    fn file(&mut self, path: &Path, role: WordRole) -> Option<bool> {
        if self.absent.contains(path.as_os_str()) || !self.spend(|left| &mut left.lookups, 1) {
            return None;
        }
        let (bytes, is_executable) = match self.files.entry(path) {
            Some(Entry::File {
                bytes,
                is_executable,
            }) => (bytes, is_executable),
            Some(Entry::Special) => return Some(false),
            None => {
                self.absent.insert(path.into());
                return None;
            }
        };
        let path: PathBuf = path.components().collect();
        let name = path.to_string_lossy();
        let by_name = syntax_by_name(&name);
        // A data file is not opened, since opening it could recall it from tape.
        let may_run = role > WordRole::Argument || is_executable || by_name.is_some();
        if !may_run || commands::is_shim(&path) || self.searched.contains(&path) {
            return Some(true);
        }
        let Some(head) = self.files.read(&path, HEAD_BYTES) else {
            return Some(false);
        };
        let is_binary = head.contains(&0) && !head.starts_with(b"#!");
        if is_binary {
            return Some(true);
        }
        let may_be_bare_script = role > WordRole::Argument || bytes <= BARE_SCRIPT_BYTES;
        let syntax = match syntax_by_head(&decode(&head)).or(by_name) {
            Some(syntax) => syntax,
            None if may_be_bare_script => Syntax::Shell,
            None => return Some(true),
        };
        Some(self.script(&path, bytes, syntax))
    }

    /// Reads a script and searches it. Returns false if it cannot be read.
    fn script(&mut self, path: &Path, bytes: u64, syntax: Syntax) -> bool {
        let wanted = self.left.bytes.min(bytes.try_into().unwrap_or(usize::MAX));
        if !self.spend(|left| &mut left.scripts, 1) {
            return true;
        }
        self.spend(
            |left| &mut left.bytes,
            bytes.try_into().unwrap_or(usize::MAX),
        );
        self.searched.insert(path.into());
        let Some(text) = self.files.read(path, wanted) else {
            return false;
        };
        self.add_directory(path.parent().unwrap_or(path).into());
        let name = path.strip_prefix(&self.directories[0]).unwrap_or(path);
        self.text(&name.to_string_lossy(), &decode(&text), syntax);
        true
    }

    /// Searches the text of a script or a function, line by line.
    fn text(&mut self, name: &str, text: &str, syntax: Syntax) {
        if !self.spend(|left| &mut left.depth, 1) {
            return;
        }
        for (number, line) in lines(text, syntax) {
            let at = Position {
                place: Some((name, number)),
                syntax,
                quoting: 0,
                effect: Effect::Runs,
            };
            self.note_line(&line, at);
            self.line(&line, syntax, at);
        }
        self.left.depth += 1;
    }
}

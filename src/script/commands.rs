//! What the words of a statement are: its command, an interpreter's script, a quoted command.

use std::path::Path;

use super::statements::Syntax;
use super::variables::{assignment, is_in_a_name};

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"];
const SHELL_ENDINGS: [&str; 5] = ["slurm", "sbatch", "sl", "job", "sub"];
const LANGUAGES: [&str; 6] = ["python", "pypy", "perl", "julia", "ruby", "Rscript"];
const LANGUAGE_ENDINGS: [&str; 5] = ["py", "pl", "jl", "rb", "R"];
/// Python's options that take no value, and so may share a word with `-m`.
const PYTHON_FLAGS: [char; 9] = ['u', 'B', 'E', 'I', 'O', 'P', 's', 'S', 'q'];

/// The shell's words that may come before a statement's command.
#[rustfmt::skip]
const KEYWORDS: [&str; 17] = [
    "if", "then", "elif", "else", "while", "until", "do", "{", "!", "command", "eval", "export",
    "local", "declare", "readonly", "nohup", "setsid",
];

/// Programs that may come before the command too, each with its options that take the next word as their value.
const PREFIXES: [(&str, &[&str]); 6] = [
    ("env", &["-u", "--unset", "-C", "--chdir"]),
    ("exec", &["-a"]),
    ("nice", &["-n", "--adjustment"]),
    ("stdbuf", &["-i", "-o", "-e"]),
    ("time", &["-o", "--output", "-f", "--format"]),
    ("timeout", &["-s", "--signal", "-k", "--kill-after"]),
];

/// Commands that run none of their arguments.
#[rustfmt::skip]
const INERT: [&str; 50] = [
    "echo", "printf", "which", "type", "hash", "whereis", "man", "module", "ml", "spack",
    "apt", "apt-get", "dnf", "yum", "pip", "cd", "pushd", "ls", "cp", "mv", "rm", "ln", "mkdir",
    "chmod", "touch", "grep", "sed", "awk", "tee", "test", "[", "[[", "set", "unset", "sleep",
    "exit", "return", "fi", "done", "sbatch", "}", "esac", "case", "shift", "shopt", "read",
    "break", "continue", "ulimit", "wait",
];

/// Python's functions and words that take text for a person to read, or that declare an option.
#[rustfmt::skip]
const MESSAGES: [&str; 11] = [
    "print", "debug", "info", "warn", "warning", "error", "raise", "add_argument", "add_option",
    "option", "ArgumentParser",
];

/// The last part of a path, even if the path is the value in `NAME=path` or `--option=path`.
pub(super) fn program(word: &str) -> &str {
    word.rsplit(['/', '=']).next().unwrap_or(word)
}

/// The name of a standard command. Any other path is a file of the user's, whatever it is called.
fn standard_name(word: &str) -> &str {
    let in_system = word
        .strip_prefix("/usr/bin/")
        .or(word.strip_prefix("/bin/"));
    in_system.unwrap_or(word)
}

/// The position of a statement's command, or the number of its words if it has no command.
pub(super) fn command(words: &[String]) -> usize {
    let mut value_options: &[&str] = &[];
    let mut rest = words.iter().enumerate();
    while let Some((position, word)) = rest.next() {
        let name = standard_name(word);
        // A time limit, or the ranks of a line for `--multi-prog`.
        let is_number = word.starts_with(|c: char| c.is_ascii_digit())
            && word
                .chars()
                .all(|c| c.is_ascii_digit() || ".,-smhd".contains(c));
        if let Some((_, options)) = PREFIXES.iter().find(|(prefix, _)| *prefix == name) {
            value_options = options;
        } else if value_options.contains(&name) {
            rest.next();
        } else if !(word.starts_with('-')
            || is_number
            || KEYWORDS.contains(&name)
            || assignment(word).is_some())
        {
            return position;
        }
    }
    words.len()
}

/// The arguments of a statement that runs none of them, such as `echo`. `None` for any other statement.
pub(super) fn inert_arguments(words: &[String], syntax: Syntax) -> Option<&[String]> {
    let (before, rest) = words.split_at(command(words));
    let (name, arguments) = rest.split_first()?;
    let only_asks = before.windows(2).any(|pair| pair == ["command", "-v"]);
    let function = name.rsplit('.').next().unwrap_or(name);
    let is_message = syntax == Syntax::Program && MESSAGES.contains(&function);
    (only_asks || is_message || INERT.contains(&standard_name(name))).then_some(arguments)
}

/// The Python module that a word names, as after `-m` or `-um`, or in `-mNAME`.
pub(super) fn module<'a>(previous: &str, word: &'a str) -> Option<&'a str> {
    let after_m = |word: &'a str| {
        let letters = word.strip_prefix('-')?;
        letters.trim_start_matches(PYTHON_FLAGS).strip_prefix('m')
    };
    let letters = previous.strip_prefix('-').unwrap_or("");
    let name = match letters.trim_start_matches(PYTHON_FLAGS) {
        "m" | "-module" => word,
        _ if is_language(program(previous)) || previous.len() == 2 => after_m(word)?,
        _ => return None,
    };
    let is_module = !name.is_empty() && name.chars().all(|c| is_in_a_name(c) || ".-".contains(c));
    is_module.then_some(name)
}

/// Where a shell or an interpreter gets its commands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// From the file that the word at this position names.
    Script(usize),
    /// From its standard input.
    Input,
}

/// Where the interpreter in the first word gets its commands. `None` if the first word is not an interpreter,
/// or if an option gives the commands.
pub(super) fn source(words: &[String]) -> Option<Source> {
    let name = program(words.first()?);
    let is_shell = SHELLS.contains(&name) || ["source", "."].contains(&name);
    if !is_shell && !is_language(name) {
        return None;
    }
    let mut rest = words.iter().enumerate().skip(1);
    while let Some((position, word)) = rest.next() {
        let Some(letters) = word.strip_prefix('-') else {
            return Some(Source::Script(position));
        };
        let is_module = letters.trim_start_matches(PYTHON_FLAGS).starts_with('m');
        match (is_shell, letters.chars().last()) {
            _ if letters.starts_with('-') => {}
            (_, None) | (true, Some('s')) => break,
            (true, _) if letters.contains('c') => return None,
            (false, _) if is_module || letters.ends_with(['c', 'e', 'm']) => {
                return None;
            }
            (true, Some('o' | 'O')) | (false, Some('X' | 'W' | 't' | 'p')) => {
                // The next word is this option's value.
                rest.next();
            }
            _ => {}
        }
    }
    Some(Source::Input)
}

fn is_language(name: &str) -> bool {
    LANGUAGES.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
}

/// The syntax that a file's name announces.
pub(super) fn syntax_by_name(name: &str) -> Option<Syntax> {
    match name.rsplit_once('.')?.1 {
        ending if SHELLS.contains(&ending) || SHELL_ENDINGS.contains(&ending) => {
            Some(Syntax::Shell)
        }
        ending if LANGUAGE_ENDINGS.contains(&ending) => Some(Syntax::Program),
        _ => None,
    }
}

/// The syntax that a file's `#!` line announces.
pub(super) fn syntax_by_head(head: &str) -> Option<Syntax> {
    let line = head.trim_start_matches('\u{feff}').lines().next()?;
    let mut words = line.strip_prefix("#!")?.split_whitespace();
    if words.any(|word| is_language(program(word))) {
        Some(Syntax::Program)
    } else {
        Some(Syntax::Shell)
    }
}

/// Whether a file is a shim of pyenv or a similar tool, which only starts the program of the same name.
pub(super) fn is_shim(path: &Path) -> bool {
    path.parent().is_some_and(|it| it.ends_with("shims"))
}

/// Whether a word may be a shell's `-c`, alone or after other letters.
pub(super) fn takes_command(word: &str) -> bool {
    word.starts_with('-') && !word.starts_with("--") && word.ends_with('c')
}

/// Whether a word may be a command in quotes, as `bash -c` and `os.system` take.
pub(super) fn is_quoted_command(word: &str) -> bool {
    word.contains(|c: char| c.is_whitespace() || ";&|(`".contains(c))
}

/// What is known of a path: all of it, or what follows its last unknown directory.
pub(super) fn known_end(path: &str) -> &str {
    match path.rsplit_once(['$', '{']) {
        Some((_, rest)) => rest.split_once('/').map_or("", |(_, end)| end),
        None => path,
    }
}

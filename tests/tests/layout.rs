//! The library's folders import in layers, no folder has a circle of files, and no program imports
//! another.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use gpu_affinity_testkit::docs::workspace;

const LAYERS: [&[&str]; 8] = [
    &["sys"],
    &["node"],
    &["config"],
    &["network", "numbering", "plan"],
    &["health", "script"],
    &["slurm"],
    &["cores", "worker"],
    &["place"],
];
const PROGRAMS: [&str; 4] = ["cli", "plugstack", "plugstack/watcher", "prolog"];

/// A module's names from its crate's root.
type Module = Vec<String>;

/// Each module of the crate under `directory`, with its code less comments and tests.
fn modules(directory: &Path, module: Module, found: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(directory)
        .unwrap()
        .map(|it| it.unwrap().path())
    {
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let below = [module.clone(), vec![name.clone()]].concat();
        if path.is_dir() {
            modules(&path, below, found);
        } else if !["tests", "fixture"].contains(&name.as_str()) {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.split("\nmod tests {").next().unwrap().lines();
            let code = lines.filter(|line| !line.trim_start().starts_with("//"));
            let is_root = ["mod", "lib", "main"].contains(&name.as_str());
            found.insert(
                if is_root { module.clone() } else { below },
                Vec::from_iter(code).join(" "),
            );
        }
    }
}

/// The paths that start a text, with braces multiplied out, and the rest of the text.
fn paths(text: &str) -> (Vec<Vec<String>>, &str) {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        let mut all = Vec::new();
        while !rest.trim_start().starts_with('}') {
            let (some, after) = paths(rest);
            all.extend(some);
            rest = after[after.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return (all, &rest.trim_start()[1..]);
    }
    let (name, rest) = text.split_at(
        text.find(|c: char| !c.is_alphanumeric() && c != '_')
            .unwrap_or(0),
    );
    let (tails, rest) = rest
        .strip_prefix("::")
        .map_or((vec![Vec::new()], rest), paths);
    let whole = |tail| [vec![name.to_owned()], tail].concat();
    (tails.into_iter().map(whole).collect(), rest)
}

/// The module that defines what a path names, through any parent that only passes it on.
fn defined_in(all: &BTreeMap<Module, String>, mut module: Module, path: &[String]) -> Module {
    for name in path {
        let below = [module.clone(), vec![name.clone()]].concat();
        if name == "super" {
            module.pop();
        } else if all.contains_key(&below) {
            module = below;
        } else {
            let code = &all[&module];
            let mut imports = code.split("use ").skip(1).flat_map(|rest| paths(rest).0);
            let is_child = |path: &[String]| all.contains_key(&[&module[..], &path[..1]].concat());
            return match imports.find(|path| path.last() == Some(name) && is_child(path)) {
                Some(path) => defined_in(all, module, &path),
                None => module,
            };
        }
    }
    module
}

/// Which modules each one uses.
fn imports(source: PathBuf) -> BTreeSet<(Module, Module)> {
    let (mut all, mut pairs) = (BTreeMap::new(), BTreeSet::new());
    modules(&source, Vec::new(), &mut all);
    for (module, code) in &all {
        let parent = module[..module.len().saturating_sub(1)].to_vec();
        for (word, start) in [("crate::", Vec::new()), ("super::", parent)] {
            for (at, _) in code
                .match_indices(word)
                .filter(|(at, _)| !code[..*at].ends_with("::"))
            {
                for path in paths(&code[at + word.len()..]).0 {
                    pairs.insert((module.clone(), defined_in(&all, start.clone(), &path)));
                }
            }
        }
    }
    pairs
}

/// The files and folders that are in a circle with others of their own folder.
fn in_circles(imports: &BTreeSet<(Module, Module)>) -> BTreeSet<Module> {
    let between_siblings = |(from, to): &(Module, Module)| {
        let depth = from.iter().zip(to).position(|(a, b)| a != b)?;
        Some((from[..=depth].to_vec(), to[..=depth].to_vec()))
    };
    let mut left: Vec<_> = imports.iter().filter_map(between_siblings).collect();
    while let Some(end) = left
        .iter()
        .position(|(_, to)| !left.iter().any(|(from, _)| from == to))
    {
        left.swap_remove(end);
    }
    left.into_iter().map(|(_, to)| to).collect()
}

#[test]
fn a_folder_of_the_library_uses_only_lower_layers() {
    let layer = |module: &Module| {
        LAYERS
            .iter()
            .position(|it| it.contains(&module[0].as_str()))
    };
    let imports = imports(workspace().join("src"));
    assert!(
        imports.len() > 500,
        "only {} imports were found",
        imports.len()
    );
    let is_wrong = |(from, to): &&(Module, Module)| {
        from[0] != to[0] && layer(to).unwrap() >= layer(from).unwrap()
    };
    assert_eq!(
        Vec::from_iter(imports.iter().filter(is_wrong)),
        Vec::<&_>::new()
    );
}

#[test]
fn no_folder_has_a_circle() {
    for name in PROGRAMS.into_iter().chain([".", "services"]) {
        let imports = imports(workspace().join(name).join("src"));
        assert_eq!(in_circles(&imports), BTreeSet::new(), "{name}");
    }
    let module = |name: &str| vec!["folder".to_owned(), name.to_owned()];
    let circle = [("a", "b"), ("b", "a"), ("b", "c")].map(|(from, to)| (module(from), module(to)));
    assert_eq!(in_circles(&circle.into()), ["a", "b"].map(module).into());
}

#[test]
fn no_program_imports_another_and_the_plugin_has_only_the_core() {
    for name in PROGRAMS {
        let manifest = fs::read_to_string(workspace().join(name).join("Cargo.toml")).unwrap();
        let ours = manifest
            .lines()
            .filter_map(|line| line.strip_prefix("gpu-affinity-"));
        let mut libraries = vec!["core.", "testkit."];
        // The plugin must not be able to call NVML or syslog.
        if name != "plugstack" {
            libraries.push("services.");
        }
        let is_other = |line: &&str| !libraries.iter().any(|it| line.starts_with(it));
        assert_eq!(Vec::from_iter(ours.filter(is_other)), [""; 0], "{name}");
    }
}

//! The docs say only what the product does. `docs/testing.md` has the rules; the lab checks the rest.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use gpu_affinity_core::config::{Site, Spec};
use gpu_affinity_core::place::report::FarCause;
use gpu_affinity_core::plan::RefusalReason;
use gpu_affinity_testkit::docs::{self, Page, workspace};
use gpu_affinity_testkit::machines;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-affinity");

/// Every inline code span, and every line of a command in a block, as words.
fn commands(page: &Page) -> Vec<Vec<String>> {
    let mut lines: Vec<String> = page
        .prose
        .split('`')
        .skip(1)
        .step_by(2)
        .map(Into::into)
        .collect();
    for block in &page.blocks {
        match block.language.as_str() {
            "console" => lines.extend(block.transcript().into_iter().map(|(command, _)| command)),
            "sh" | "bash" => lines.extend(block.text.replace("\\\n", "").lines().map(Into::into)),
            _ => {}
        }
    }
    let simple = lines
        .iter()
        .flat_map(|line| line.split(" # ").next().unwrap().split(['|', ';', '&']));
    let bare = |word: &str| {
        word.trim_matches(['[', ']', '\'', '"', '(', ')', '\\'])
            .to_owned()
    };
    simple
        .map(|command| command.split_whitespace().map(bare).collect())
        .collect()
}

/// Fails with every complaint about every page.
fn for_each_page(mut complaints: impl FnMut(&Page) -> Vec<String>) {
    let pages = docs::pages();
    assert!(pages.len() > 3, "the pages were not found");
    let named = |page: &Page| {
        let all = complaints(page).into_iter();
        all.map(|text| format!("{}: {text}\n", page.path.display()))
            .collect::<String>()
    };
    let all: String = pages.iter().map(named).collect();
    assert!(all.is_empty(), "\n{all}");
}

fn is_placeholder(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_uppercase() || "$<".contains(c)) || word.contains("...")
}

#[test]
fn every_subcommand_and_flag_exists() {
    let mut helps = HashMap::new();
    for_each_page(|page| {
        let mut complaints = Vec::new();
        for words in commands(page) {
            let Some(start) = words.iter().position(|word| word == "gpu-affinity") else {
                continue;
            };
            let own: Vec<&String> = words[start + 1..]
                .iter()
                .take_while(|word| *word != "--")
                .collect();
            let subcommand = own
                .first()
                .filter(|word| !word.starts_with('-') && !is_placeholder(word));
            let help = helps
                .entry(subcommand.map(ToString::to_string))
                .or_insert_with(|| {
                    Command::new(PROGRAM)
                        .args(subcommand)
                        .arg("--help")
                        .output()
                        .unwrap()
                });
            let text = String::from_utf8_lossy(&help.stdout);
            let known = |flag: &str| text.split([' ', ',', '\n', '=']).any(|word| word == flag);
            let mut flags = own.iter().filter(|word| word.starts_with('-')).map(|word| {
                if word.starts_with("--") {
                    word.split('=').next().unwrap()
                } else {
                    word.get(..2).unwrap_or(word)
                }
            });
            if !help.status.success() || !flags.all(known) {
                complaints.push(format!("no such command or flag: {}", words.join(" ")));
            }
        }
        complaints
    });
}

#[test]
fn every_spec_and_toml_block_parses() {
    for_each_page(|page| {
        let words = commands(page).concat();
        let specs = words.iter().filter_map(|word| {
            word.strip_prefix("--gpu-affinity=")
                .or(word.strip_prefix("default="))
        });
        // A transcript may show the answer to a misspelt word.
        let shown = |spec: &str| {
            page.blocks
                .iter()
                .any(|it| it.language == "console" && it.text.contains(&format!("{spec:?}")))
        };
        let specs = specs
            .filter(|spec| !is_placeholder(spec) && Spec::help(spec).is_none() && !shown(spec));
        let tomls = page.blocks.iter().filter(|block| block.language == "toml");
        (specs.filter_map(|spec| Some(spec.parse::<Spec>().err()?.to_string())))
            .chain(tomls.filter_map(|block| Site::parse(&block.text).err()))
            .collect()
    });
}

fn make_targets() -> String {
    let makefile = fs::read_to_string(workspace().join("Makefile")).unwrap();
    let targets = makefile
        .lines()
        .find_map(|line| line.strip_prefix(".PHONY:"));
    targets.unwrap().into()
}

/// Some targets take too long for any test to run them.
#[test]
fn the_commands_of_every_make_target_parse() {
    for target in make_targets().split_whitespace() {
        let checked = Command::new("bash")
            .args(["-o", "pipefail", "-c", "make --dry-run $0 | sh -n", target])
            .current_dir(workspace())
            .output()
            .unwrap();
        assert!(checked.status.success(), "{target}: {checked:?}");
    }
}

#[test]
fn every_make_target_exists() {
    let targets = make_targets();
    for_each_page(|page| {
        let words = commands(page);
        let named = words
            .iter()
            .flat_map(|words| words.windows(2))
            .filter(|pair| pair[0] == "make");
        let unknown =
            |word: &String| !is_placeholder(word) && !targets.split(' ').any(|it| it == word);
        named
            .filter(|pair| unknown(&pair[1]))
            .map(|pair| format!("no target {}", pair[1]))
            .collect()
    });
}

#[test]
fn every_relative_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let text = heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-");
        text.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for_each_page(|page| {
        let links = page
            .prose
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0));
        let leads = |link: &str| {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() {
                page.path.clone()
            } else {
                page.path.with_file_name("").join(file)
            };
            let has = |line: &str| line.starts_with('#') && anchor(line) == section;
            path.exists() && (section.is_empty() || docs::page(path).prose.lines().any(has))
        };
        links
            .filter(|link| !link.contains("://") && !leads(link))
            .map(|link| format!("dead link {link}"))
            .collect()
    });
}

#[test]
fn every_page_that_the_code_or_a_sample_names_exists() {
    let mut grep = Command::new("grep");
    grep.args(["-rIhoE", r"docs/[a-z-]+\.md"])
        .current_dir(workspace());
    let found = grep.args([
        "src",
        "cli",
        "plugstack",
        "prolog",
        "services",
        "packaging",
        "tests",
        "Makefile",
    ]);
    let found = String::from_utf8(found.output().unwrap().stdout).unwrap();
    assert!(found.contains("admin-guide"));
    let missing = found
        .lines()
        .filter(|page| !workspace().join(page).exists());
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}

#[test]
fn troubleshooting_has_every_cause_and_every_refusal() {
    let page = docs::page("docs/troubleshooting.md").prose.to_lowercase();
    let causes = FarCause::ALL.iter();
    let causes = causes.map(|it| format!("| `{}` | {}. |", it.word(), it.reason().to_lowercase()));
    let refusals = RefusalReason::WORDS
        .iter()
        .map(|word| format!(" | `{word}` | "));
    let missing = causes.chain(refusals).filter(|row| !page.contains(row));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}

#[test]
fn the_admin_guides_edits_change_nothing_the_second_time() {
    let root = tempfile::tempdir().unwrap();
    let mut blocks = docs::page("docs/admin-guide.md").blocks;
    blocks
        .retain(|it| it.language == "sh" && (it.text.contains("$conf") || it.text.contains(">>")));
    assert!(blocks.len() >= 6);
    // Each absolute path is made relative, and each program that would reach the host does nothing.
    let mut script = format!(
        "for it in apt-get dpkg scontrol gpu-affinity opt/gpu-affinity/bin/gpu-affinity tar; do eval \"$it() {{ :; }}\"; done
        mkdir -p etc/slurm/plugstack.conf.d opt/slurm/etc usr/share/gpu-affinity
        cp {0}/plugstack/plugstack.conf usr/share/gpu-affinity; cp {0}/packaging/gpu-affinity.toml etc/slurm
        : >etc/slurm/slurm.conf\n",
        workspace().display()
    );
    for block in &blocks {
        let text = block
            .text
            .replace("/etc/slurm/", "etc/slurm/")
            .replace("/opt/", "opt/")
            .replace("/usr/", "usr/");
        script += &format!(
            "{text}\nonce=$(grep -r '' .)\n{text}\ndiff <(sort <<<\"$once\") <(grep -r '' . | sort)\n"
        );
    }
    let mut bash = Command::new("bash");
    let output = bash
        .args(["-ec", &script])
        .current_dir(&root)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn the_manual_can_be_read_in_one_evening() {
    let pages = docs::pages()
        .into_iter()
        .filter(|it| !it.path.ends_with("CHANGELOG.md"));
    let texts = pages.map(|page| fs::read_to_string(page.path).unwrap());
    let words: usize = texts.map(|text| text.split_whitespace().count()).sum();
    assert!(words < 18_000, "{words} words");
}

#[test]
fn every_transcript_is_checked_somewhere() {
    for_each_page(|page| {
        let is_checked = |marker: &str| match marker.split_once(": ") {
            Some(("checked by", test)) => {
                fs::read_to_string(workspace().join(test)).is_ok_and(|source| {
                    source.contains(page.path.file_name().unwrap().to_str().unwrap())
                })
            }
            Some((kind, _)) => kind == "machine",
            None => ["lab", "demo"].contains(&marker),
        };
        let blocks = page
            .blocks
            .iter()
            .filter(|it| it.language == "console" && !is_checked(&it.marker));
        blocks
            .map(|block| format!("nothing checks {}", block.place))
            .collect()
    });
}

#[test]
fn transcripts_on_described_machines_are_true() {
    let mut trees = HashMap::new();
    for block in docs::pages().into_iter().flat_map(|page| page.blocks) {
        let Some(wanted) = block.marker.strip_prefix("machine: ") else {
            continue;
        };
        let tree = trees.entry(wanted.to_owned()).or_insert_with(|| {
            let (name, iommu) = wanted.split_once(" iommu=").unzip();
            let machine = match name.unwrap_or(wanted) {
                "dgx_a100" => machines::dgx_a100(),
                "hgx_h100" => machines::hgx_h100(),
                "mi250" => machines::mi250(),
                "frontier" => machines::frontier(),
                "lab_sparse_nvidia" => machines::lab_sparse_nvidia(),
                "lab_sparse_amd" => machines::lab_sparse_amd(),
                other => panic!("{}: no machine {other}", block.place),
            };
            iommu
                .map_or(machine.clone(), |mode| machine.iommu(mode))
                .tree()
        });
        let directory = tempfile::tempdir().unwrap();
        block.replay(|command| {
            let script = format!(
                r#"gpu-affinity() {{
                    if [[ " $* " = *" --node"* ]]; then "$0" "$@"; else "$0" --node "$TREE" "$@"; fi
                }}
                {command}"#
            );
            let mut bash = Command::new("bash");
            bash.args(["-c", &script, PROGRAM])
                .env("TREE", tree.path())
                .current_dir(&directory);
            let output = bash.output().unwrap();
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
        });
    }
}

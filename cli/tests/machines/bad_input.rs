//! Files that are cut, empty or of the wrong kind, and exports that have been through an editor.

use std::fs;
use std::path::Path;
use std::process::Command;

use gpu_affinity_testkit::machines;

use crate::run;

#[track_caller]
fn assert_refused(mut command: Command, path: &Path, expected: &str) {
    let error = run::stderr(&mut command, 2);
    assert!(
        error.contains(path.to_str().unwrap()) && error.contains(expected),
        "{error}"
    );
    assert_eq!(error.lines().count(), 1, "{error}");
}

fn export() -> String {
    run::lstopo(machines::lab_sparse_nvidia().tree().path())
}

#[test]
fn a_bad_node_gets_exit_2_and_is_named() {
    let (xml, capture) = (export(), fs::read(run::data("format-1.tar.gz")).unwrap());
    let changed = |from, to| {
        assert!(xml.contains(from), "{from}");
        xml.replace(from, to).into_bytes()
    };
    for (bytes, expected) in [
        (Vec::new(), "is empty"),
        (b"hello\n".into(), "not a capture or an lstopo export"),
        ((0..=255).collect(), "not a capture or an lstopo export"),
        (
            b"<system version=\"1\"/>".into(),
            "<system>, not <topology>",
        ),
        (capture[..capture.len() / 2].into(), "cut short"),
        (capture[..capture.len() - 1].into(), "cut short"),
        (xml.as_bytes()[..xml.len() / 2].into(), "cut short"),
        (
            changed("<topology version=\"2.0\"", "<topology version=\"9.0\""),
            "too new for the installed hwloc",
        ),
        (changed("type=\"PU\"", "type=\"Misc\""), "lists no cores"),
        (
            changed("type=\"Package\"", "type=\"Parcel\""),
            "unrecognized object type string Parcel",
        ),
        (
            changed("type=\"PU\" os_index=\"3\"", "type=\"PU\" os_index=\"2\""),
            "",
        ),
        (changed(" complete_cpuset=", " other="), "hwloc"),
        (
            changed("pci_busid=\"0000:13:", "pci_busid=\"10000:13:"),
            "PCI domain of 10000:13:00.0",
        ),
        (vec![b' '; 17 << 20], "limit of 16 MiB"),
    ] {
        let file = run::file(&bytes);
        for words in ["plan", "topo"] {
            assert_refused(run::command(file.path(), words), file.path(), expected);
        }
    }
}

#[test]
fn a_missing_file_or_a_directory_of_other_things_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let (missing, output) = (
        directory.path().join("missing"),
        directory.path().join("out.tar.gz"),
    );
    assert_refused(run::command(&missing, "topo"), &missing, "No such file");
    for words in ["topo", &format!("capture {}", output.display())] {
        assert_refused(
            run::command(directory.path(), words),
            directory.path(),
            "sys/devices/system/cpu/online",
        );
    }
    assert!(!output.exists());
    let nowhere = missing.join("out");
    for words in ["capture", "plan --svg"] {
        assert_refused(
            run::command(
                &run::data("format-1.tar.gz"),
                &format!("{words} {}", nowhere.display()),
            ),
            &nowhere,
            "No such file",
        );
    }
}

#[test]
fn import_names_a_bad_file() {
    for (text, expected) in [
        ("", "is empty"),
        ("<system><cpu numaid=\"0\">", "cut short"),
        ("<topology/>", "not an NCCL topology file"),
        ("<system/>", "no device"),
    ] {
        let file = run::file(text.as_bytes());
        let mut import = Command::new(run::PROGRAM);
        import.arg("import").arg(file.path());
        assert_refused(import, file.path(), expected);
    }
}

#[test]
fn an_export_gives_no_verdict_on_an_iommu_that_it_does_not_describe() {
    let file = run::file(export().as_bytes());
    assert_refused(
        run::command(file.path(), "check"),
        file.path(),
        "gpu-affinity capture",
    );
}

#[test]
fn an_edited_export_reads_like_a_clean_one() {
    let clean = export();
    let expected = run::json(run::file(clean.as_bytes()).path(), "plan");
    for edited in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', ""),
        format!("\n{clean}"),
        clean.replace('"', "'"),
        clean.replace("<object ", "<!-- a note -->\n<object\n"),
    ] {
        assert_eq!(
            run::json(run::file(edited.as_bytes()).path(), "plan"),
            expected
        );
    }
}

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
            "`gpu-affinity import FILE`",
        ),
        (capture[..capture.len() / 2].into(), "cut short"),
        (capture[..capture.len() - 1].into(), "cut short"),
        (xml.as_bytes()[..xml.len() / 2].into(), "cut short"),
        (
            changed("<topology version=\"2.0\"", "<topology version=\"9.0\""),
            "its XML version, 9, is too new",
        ),
        (changed("\n", "\n0: "), "at 2:1, in \"0: <!DOCTYPE"),
        (changed("type=\"PU\"", "type=\"Misc\""), "lists no cores"),
        (
            changed("type=\"Package\"", "type=\"Parcel\""),
            "\"Parcel\" is not a type of object",
        ),
        (
            changed("type=\"PU\" os_index=\"3\"", "type=\"PU\" os_index=\"2\""),
            "CPU 2 is listed twice",
        ),
        (changed(" cpuset=", " other="), "has no cpuset"),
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
        format!("$ srun lstopo --of xml\nsrun: job 7 queued and waiting\n{clean}$ "),
        format!("```xml\n{clean}```\n"),
        clean.replace('"', "'"),
        clean.replace("<object ", "<!-- a note -->\n<object\n"),
    ] {
        assert_eq!(
            run::json(run::file(edited.as_bytes()).path(), "plan"),
            expected
        );
    }
    // PowerShell's `>` writes UTF-16.
    let wide = format!("\u{feff}{clean}");
    let wide: Vec<u8> = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(run::json(run::file(&wide).path(), "plan"), expected);
}

/// The first lines of each tool's output, in its own layout.
#[test]
fn another_tools_output_is_named_with_the_command_to_run_instead() {
    let tree = machines::lab_sparse_nvidia().tree();
    let lstopo = |format| {
        let mut lstopo = Command::new("lstopo-no-graphics");
        run::stdout(lstopo.args(["--of", format, "--input"]).arg(tree.path()))
    };
    let topo = "\t\x1b[4mGPU0\tGPU1\tCPU Affinity\tNUMA Affinity\x1b[0m\nGPU0\t X \tSYS\t0-7\t0\n";
    let rocm =
        "===== ROCm System Management Interface =====\n===== Weight between two GPUs =====\n";
    for (text, what) in [
        (topo.to_owned(), "`nvidia-smi topo -m`"),
        (topo.replace('\t', "    "), "`nvidia-smi topo -m`"),
        ("| NVIDIA-SMI 550.54.15 |\n".into(), "`nvidia-smi`"),
        (rocm.into(), "`rocm-smi`"),
        (lstopo("console"), "`lstopo`, not its XML"),
        (lstopo("ascii"), "`lstopo`, not its XML"),
        (lstopo("svg"), "a picture"),
        ("node 0 cpus: 0 1\n".into(), "`numactl --hardware`"),
        (run::text(tree.path(), "topo --json"), "JSON output"),
        ("hello\n".into(), "not a capture or an lstopo export;"),
    ] {
        let file = run::file(text.as_bytes());
        for expected in [what, "run `gpu-affinity capture FILE.tar.gz`"] {
            assert_refused(run::command(file.path(), "plan"), file.path(), expected);
        }
    }
}

#[test]
fn a_file_that_another_option_takes_is_sent_there() {
    let nccl = r#"<system version="1"><cpu numaid="0"><pci busid="0000:01:00.0"/></cpu></system>"#;
    for (text, expected) in [
        (nccl, "`gpu-affinity import FILE`"),
        ("[nic]\nallow = []\n", "give it to --config"),
        ("PK\x03\x04", "unpack it"),
    ] {
        let file = run::file(text.as_bytes());
        assert_refused(run::command(file.path(), "topo"), file.path(), expected);
    }
    let file = run::file(export().as_bytes());
    let mut import = Command::new(run::PROGRAM);
    import.arg("import").arg(file.path());
    assert_refused(import, file.path(), "give it to --node");
}

#[test]
fn a_capture_that_a_browser_has_gunzipped_still_opens() {
    let capture = run::data("format-1.tar.gz");
    let tar = Command::new("gzip").arg("-dc").arg(&capture).output();
    let tar = tar.unwrap().stdout;
    let whole = run::file(&tar);
    assert_eq!(run::json(whole.path(), "plan"), run::json(&capture, "plan"));
    // A bare tar has no checksum. Of three blocks in a row, one ends an entry.
    let half = tar.len() / 1024;
    for blocks in half..half + 3 {
        let cut = run::file(&tar[..512 * blocks]);
        assert_refused(run::command(cut.path(), "plan"), cut.path(), "cut short");
    }
}

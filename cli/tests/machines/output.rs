//! The files that commands write.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use gpu_affinity_testkit::machines;

use crate::run;

const WRITERS: [&str; 2] = ["capture", "plan --svg"];

#[test]
fn a_failed_write_leaves_the_old_file_whole_and_nothing_beside_it() {
    let tree = machines::lab_sparse_nvidia().tree();
    for words in WRITERS {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("out");
        fs::write(&file, "the old file").unwrap();
        let writer = run::command(tree.path(), &format!("{words} {}", file.display()));
        // Past 512 bytes, a write fails as it does on a full disk.
        let mut limited = Command::new("sh");
        limited.args(["-c", r#"trap "" XFSZ; ulimit -f 1; exec "$@""#, "sh"]);
        let error = run::stderr(limited.arg(run::PROGRAM).args(writer.get_args()), 2);
        assert!(error.contains("out: File too large"), "{error}");
        assert_eq!(fs::read_to_string(&file).unwrap(), "the old file");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}

#[test]
fn a_write_goes_through_a_link_and_keeps_the_files_mode() {
    let tree = machines::lab_sparse_nvidia().tree();
    for words in WRITERS {
        let directory = tempfile::tempdir().unwrap();
        let [file, link, fresh, plain] =
            ["file", "link", "fresh", "plain"].map(|name| directory.path().join(name));
        for old in [&file, &plain] {
            fs::write(old, "the old file").unwrap();
        }
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        symlink("file", &link).unwrap();
        for name in ["link", "fresh"] {
            let mut writer = run::command(tree.path(), &format!("{words} {name}"));
            run::stdout(writer.current_dir(directory.path()));
        }
        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), fs::read(&fresh).unwrap());
        assert_eq!((mode(&file), mode(&fresh)), (0o640, mode(&plain)));
    }
}

#[test]
fn a_capture_can_go_down_a_pipe() {
    let tree = machines::lab_sparse_nvidia().tree();
    let piped = run::command(tree.path(), "capture /proc/self/fd/1").output();
    let saved = run::capture(tree.path());
    assert_eq!(piped.unwrap().stdout, fs::read(saved.path()).unwrap());
}

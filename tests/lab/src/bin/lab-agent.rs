//! Runs in the guest, and answers the harness over a virtio serial port until that closes.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpu_affinity_lab::protocol::{OUTPUT_CAP, Output, Request, TIMED_OUT, User};
use rustix::process::{Pid, Signal, kill_process_group};

fn main() -> io::Result<()> {
    // The kernel adds the port in its own time.
    let port = loop {
        let entry = fs::read_dir("/sys/class/virtio-ports")?.flatten().next();
        let path = entry.map(|entry| Path::new("/dev").join(entry.file_name()));
        match path.map(|path| File::options().read(true).write(true).open(path)) {
            Some(Ok(port)) => break port,
            _ => std::thread::sleep(Duration::from_millis(50)),
        }
    };
    let reply =
        |output: &Output| (&port).write_all((serde_json::to_string(output)? + "\n").as_bytes());
    reply(&Output::default())?;
    for line in BufReader::new(&port).lines() {
        let result = match serde_json::from_str(&line?)? {
            Request::Run {
                user,
                script,
                seconds,
            } => run(user, &script, seconds),
            Request::Put { from, to, mode } => put(&from, Path::new(&to), mode),
        };
        reply(&result.unwrap_or_else(|error| Output {
            status: 125,
            stderr: format!("lab-agent: {error}"),
            ..Output::default()
        }))?;
    }
    Ok(())
}

/// By rename, since writing over a loaded plugin crashes slurmstepd.
fn put(from: &str, to: &Path, mode: u32) -> io::Result<Output> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    let new = to.with_extension("lab-new");
    fs::write(&new, fs::read(from)?)?;
    fs::set_permissions(&new, fs::Permissions::from_mode(mode))?;
    fs::rename(new, to)?;
    Ok(Output::default())
}

/// Output goes to files, not pipes, so that a script may leave a process in the background.
fn run(user: User, script: &str, seconds: u64) -> io::Result<Output> {
    let (name, id, home) = match user {
        User::Root => ("root", 0, "/root"),
        User::Alice => ("alice", 1000, "/home/alice"),
        User::Bob => ("bob", 1001, "/home/bob"),
    };
    let files = ["/run/lab/stdout", "/run/lab/stderr"];
    let [stdout, stderr] = files.map(|path| {
        let _ = fs::remove_file(path);
        let file = File::options().create(true).append(true).open(path)?;
        std::os::unix::fs::fchown(&file, Some(id), Some(id))?;
        io::Result::Ok(file)
    });
    let start = Instant::now();
    let mut child = Command::new("/bin/bash")
        .args(["-c", script])
        .env_clear()
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin")
        .envs([
            ("HOME", home),
            ("USER", name),
            ("LOGNAME", name),
            ("SHELL", "/bin/bash"),
        ])
        .current_dir(home)
        .uid(id)
        .gid(id)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(stdout?)
        .stderr(stderr?)
        .spawn()?;
    let group = Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(child.wait()));
    let status = match receiver.recv_timeout(Duration::from_secs(seconds)) {
        Ok(status) => {
            let status = status?;
            status
                .code()
                .unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
        }
        Err(_) => {
            kill_process_group(group, Signal::KILL)?;
            TIMED_OUT
        }
    };
    let elapsed = start.elapsed();
    Ok(Output {
        status,
        stdout: capped(files[0])?,
        stderr: capped(files[1])?,
        elapsed,
    })
}

fn capped(path: &str) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(OUTPUT_CAP).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

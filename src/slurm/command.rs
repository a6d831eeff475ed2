//! Running Slurm's commands, with a time limit.

use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use crate::config::SlurmSettings;
use crate::os::sys;

/// Runs one of Slurm's commands by its absolute path, in a clean environment, and kills it at the
/// time limit. It suits commands that print less than a pipe holds (64 KiB).
pub fn run(
    settings: &SlurmSettings,
    name: &str,
    arguments: &[&str],
    limit: Duration,
) -> io::Result<Output> {
    let mut command = Command::new(find(settings, name)?);
    command
        .args(arguments)
        .env_clear()
        .envs(env::var_os("SLURM_CONF").map(|path| ("SLURM_CONF", path)));
    let child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    wait(child, limit)
}

/// Waits for a child and collects its output, or kills it at the time limit.
pub fn wait(mut child: Child, limit: Duration) -> io::Result<Output> {
    let deadline = Instant::now() + limit;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if Instant::now() >= deadline {
            // Not reaped: a child stuck in a driver would never let the wait return.
            child.kill()?;
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no answer in {limit:?}"),
            ));
        }
        thread::sleep(Duration::from_millis(2));
    };
    let stdout = child.stdout.take().map(sys::drain).unwrap_or_default();
    let stderr = child.stderr.take().map(sys::drain).unwrap_or_default();
    Ok(Output {
        status,
        stdout,
        stderr,
    })
}

fn find(settings: &SlurmSettings, name: &str) -> io::Result<PathBuf> {
    let directories = match &settings.bin_dir {
        Some(directory) => vec![directory.clone()],
        None => {
            // Under slurmstepd this is Slurm's own prefix; for the prolog, the one it was installed in.
            let beside = env::current_exe()
                .ok()
                .and_then(|program| Some(program.parent()?.parent()?.join("bin")));
            beside
                .into_iter()
                .chain(["/usr/bin", "/usr/local/bin", "/opt/slurm/bin"].map(PathBuf::from))
                .collect()
        }
    };
    let found = directories
        .iter()
        .map(|directory| directory.join(name))
        .find(|path| path.is_absolute() && path.is_file());
    found.ok_or_else(|| {
        io::Error::new(
            io::ErrorKind::NotFound,
            format!("{name} was not found; set bin_dir under [slurm] in the TOML"),
        )
    })
}

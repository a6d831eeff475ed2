//! Running Slurm's commands, with a time limit.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use super::conf_path;
use crate::config::SlurmSettings;
use crate::sys::child::Child;

/// Runs one of Slurm's commands by its absolute path, in a clean environment, and kills it at the
/// time limit. Returns what the command printed. If the command fails, the error holds its output.
pub fn run(
    settings: &SlurmSettings,
    name: &str,
    arguments: &[&str],
    limit: Duration,
) -> io::Result<String> {
    let mut command = Command::new(find(settings, name)?);
    command
        .args(arguments)
        .env_clear()
        .envs(env::var_os("SLURM_CONF").map(|path| ("SLURM_CONF", path)));
    let mut child = Child::spawn(&mut command)?;
    match child.wait(limit)? {
        status if status.success() => Ok(child.stdout()),
        status => Err(io::Error::other(format!(
            "{} ({status})",
            (child.stderr() + &child.stdout()).trim()
        ))),
    }
}

/// `PREFIX/bin`, given a file such as `PREFIX/sbin/slurmstepd` or `PREFIX/etc/slurm.conf`.
fn bin_of_prefix(file: PathBuf) -> Option<PathBuf> {
    Some(file.parent()?.parent()?.join("bin"))
}

fn find(settings: &SlurmSettings, name: &str) -> io::Result<PathBuf> {
    let directories = match &settings.bin_dir {
        Some(directory) => vec![directory.clone()],
        None => {
            // Under slurmstepd this is Slurm's own prefix. In the prolog it is the prolog's own.
            let beside = env::current_exe().ok().and_then(bin_of_prefix);
            beside
                .into_iter()
                .chain(["/usr/bin", "/usr/local/bin", "/opt/slurm/bin"].map(PathBuf::from))
                .chain(conf_path().and_then(bin_of_prefix))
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

//! The Slurm installation on this host: its configuration files and its commands.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use crate::config::SlurmSettings;
use crate::sys;

/// slurm.conf, in the order that Slurm looks for it. The last two are a configless node's copies.
pub fn conf_path() -> Option<PathBuf> {
    let usual = [
        "/etc/slurm/slurm.conf",
        "/usr/local/etc/slurm.conf",
        "/run/slurm/conf/slurm.conf",
        "/var/spool/slurmd/conf-cache/slurm.conf",
    ];
    let named = env::var_os("SLURM_CONF").map(PathBuf::from);
    named
        .into_iter()
        .chain(usual.map(PathBuf::from))
        .find(|path| path.is_file())
}

/// The lines of a Slurm configuration file, without comments, with continued lines joined and
/// `Include` lines replaced by the files that they name.
pub fn conf_lines(path: &Path) -> io::Result<Vec<String>> {
    read_lines(path, 4)
}

fn read_lines(path: &Path, depth_left: u32) -> io::Result<Vec<String>> {
    let text = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    let bare: Vec<&str> = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or("").trim_end())
        .collect();
    let mut lines = Vec::new();
    for line in bare
        .join("\n")
        .replace("\\\n", "")
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
    {
        let included = line
            .split_once(char::is_whitespace)
            .filter(|(word, _)| word.eq_ignore_ascii_case("include") && depth_left > 0);
        let included = included.and_then(|(_, name)| {
            read_lines(&path.with_file_name("").join(name.trim()), depth_left - 1).ok()
        });
        lines.extend(included.unwrap_or_else(|| vec![line.to_owned()]));
    }
    Ok(lines)
}

/// The last value of `Key=value` in these lines. Keys ignore case.
pub fn conf_value<'a>(lines: &'a [String], key: &str) -> Option<&'a str> {
    let pairs = lines
        .iter()
        .flat_map(|line| line.split_whitespace())
        .filter_map(|word| word.split_once('='));
    pairs
        .rev()
        .find(|(name, _)| name.eq_ignore_ascii_case(key))
        .map(|(_, value)| value.trim_matches('"'))
}

/// The uid of SlurmUser.
pub fn user_id() -> Option<u32> {
    let lines = conf_lines(&conf_path()?).ok()?;
    let user = conf_value(&lines, "SlurmUser")?;
    user.parse().ok().or_else(|| sys::user_id(user))
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_through_includes_comments_and_continued_lines() {
        let directory = tempfile::tempdir().unwrap();
        let conf = directory.path().join("slurm.conf");
        fs::write(
            &conf,
            "#SlurmUser=nobody\nInclude more.conf\nTaskPlugin=a,\\\nb # c\n",
        )
        .unwrap();
        fs::write(directory.path().join("more.conf"), "slurmuser=slurm\n").unwrap();
        let lines = conf_lines(&conf).unwrap();
        assert_eq!(conf_value(&lines, "SlurmUser"), Some("slurm"));
        assert_eq!(conf_value(&lines, "TaskPlugin"), Some("a,b"));
    }
}

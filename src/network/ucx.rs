//! How UCX is set up in a process before the plugin sets anything: its `ucx.conf` and its transports.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::sys::deadline::Unread;
use crate::sys::limits::FILE_BYTES;
use crate::sys::{Directory, Env, Files, deadline};

pub(super) const NET_DEVICES: &str = "UCX_NET_DEVICES";
const TLS: &str = "UCX_TLS";
/// UCX aborts on a longer list.
pub(super) const MOST_DEVICES: usize = 64;
/// How long a task waits for all the places where a `ucx.conf` may be.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

/// Each transport that runs over an InfiniBand or RoCE port, by all the names that select it.
const RDMA_TRANSPORTS: [&[&str]; 5] = [
    &["rc_verbs", "rc_v", "rc", "ib"],
    &["rc_mlx5", "rc_x", "rc", "ib"],
    &["ud_verbs", "ud_v", "ud", "ib"],
    &["ud_mlx5", "ud_x", "ud", "ib"],
    &["dc_mlx5", "dc_x", "dc", "ib"],
];

/// What a process's `ucx.conf` files say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct UcxSetup {
    /// Whether a `ucx.conf` sets `UCX_NET_DEVICES`. Also true if reading one timed out, since that one might.
    pub names_devices: bool,
    /// Whether a `ucx.conf` sets a `UCX_TLS` with no RDMA transport.
    pub shuns_rdma: bool,
}

impl UcxSetup {
    /// Reads the `ucx.conf` files of this process, which has these variables. This opens the user's files, so
    /// root's code must never call it.
    pub fn read(env: &Env) -> Self {
        let paths = conf_files(env);
        let paths = Vec::from_iter(paths.iter().filter_map(|it| Some(it.to_str()?.to_owned())));
        let mut setup = Self::default();
        // A dead file server must not hold up a job that would never have looked there.
        let read = |path: &String| Directory(PathBuf::new()).read(path, FILE_BYTES);
        for answer in deadline::read_each(&paths, READ_TIMEOUT, read) {
            let Ok(bytes) = answer else {
                setup.names_devices |= matches!(answer, Err(Unread::TimedOut(_)));
                continue;
            };
            for (name, value) in settings(&String::from_utf8_lossy(&bytes)) {
                setup.names_devices |= name == NET_DEVICES;
                setup.shuns_rdma |= name == TLS && !has_rdma(value);
            }
        }
        setup
    }

    /// Whether the process may use a transport that needs a port. The variable `UCX_TLS` overrides the files.
    pub(super) fn may_use_rdma(&self, env: &Env) -> bool {
        env.get(TLS).map_or(!self.shuns_rdma, |list| has_rdma(list))
    }
}

/// Whether a value of `UCX_TLS` leaves an RDMA transport: `rc,sm` and `^tcp` do, `tcp` and `^ib` do not.
fn has_rdma(list: &str) -> bool {
    let (negated, list) = match list.strip_prefix('^') {
        Some(rest) => (true, rest),
        None => (false, list),
    };
    let words = || list.split(',').map(|word| word.trim_start_matches('\\'));
    let is_listed = |names: &[&str]| words().any(|word| word == "all" || names.contains(&word));
    RDMA_TRANSPORTS
        .iter()
        .any(|names| is_listed(names) != negated)
}

/// UCX reads the file in its own installation, in the home directory, in `UCX_CONFIG_DIR` and in
/// the working directory. Which installation a program will load cannot be known, so this names
/// the system's and those that the variables point to.
fn conf_files(env: &Env) -> Vec<PathBuf> {
    let listed = |name| {
        let entries = env.get(name).map_or("", String::as_str).split(':');
        entries.filter(|entry| !entry.is_empty())
    };
    // A module for a UCX that programs find by their rpath sets only PATH.
    let programs = listed("PATH").filter(|entry| entry.to_lowercase().contains("ucx"));
    let modules = listed("LD_LIBRARY_PATH")
        .chain(programs)
        .filter_map(|entry| Path::new(entry).parent());
    let prefixes = ["/", "/usr", "/usr/local"]
        .into_iter()
        .chain(listed("CONDA_PREFIX"))
        .map(Path::new);
    // Older releases look in `etc` itself.
    let installed = prefixes
        .chain(modules)
        .flat_map(|prefix| ["etc/ucx", "etc"].map(|etc| prefix.join(etc)));
    let own = ["HOME", "UCX_CONFIG_DIR"]
        .into_iter()
        .filter_map(|name| env.get(name))
        .map(PathBuf::from);
    let mut directories: Vec<PathBuf> = installed.chain(own).chain([".".into()]).collect();
    directories.dedup();
    directories
        .iter()
        .map(|directory| directory.join("ucx.conf"))
        .collect()
}

/// The names and values of an INI file. Sections are ignored, though one may be meant for other CPUs. Counting
/// such a section is safe: the plugin then only leaves UCX's settings alone.
fn settings(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.trim_start_matches('\u{feff}')
        .lines()
        .filter_map(|line| {
            let (name, value) = line.split_once(['=', ':'])?;
            Some((name.trim(), value.split(';').next()?.trim()))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transports_are_read_as_ucx_reads_them() {
        for list in [
            "all",
            "rc",
            "tcp,ib",
            "sm,dc_x",
            "\\ud_verbs",
            "^tcp",
            "^rc,ud",
            "^cuda_ipc",
        ] {
            assert!(has_rdma(list), "{list}");
        }
        for list in [
            "tcp",
            "sm,self,cuda_copy",
            "^ib",
            "^rc,ud,dc",
            "tcp,ud:aux",
            "srd",
            "rocm",
            "",
        ] {
            assert!(!has_rdma(list), "{list}");
        }
    }

    fn read(file: &str, text: &[u8], variable: &str, value: &str) -> UcxSetup {
        let top = tempfile::tempdir().unwrap();
        let file = top.path().join(file);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, text).unwrap();
        let value = value.replace('@', top.path().to_str().unwrap());
        UcxSetup::read(&Env::from([(variable.into(), value)]))
    }

    #[test]
    fn a_conf_is_found_wherever_ucx_looks() {
        for (file, variable, value) in [
            ("ucx.conf", "HOME", "@"),
            ("site/ucx.conf", "UCX_CONFIG_DIR", "@/site/"),
            ("etc/ucx/ucx.conf", "CONDA_PREFIX", "@"),
            (
                "hpcx/etc/ucx/ucx.conf",
                "LD_LIBRARY_PATH",
                "/none/lib::@/hpcx/lib/",
            ),
            ("UCX/1.14/etc/ucx.conf", "PATH", "/usr/bin:@/UCX/1.14/bin"),
        ] {
            assert!(
                read(file, b"UCX_NET_DEVICES=eth0", variable, value).names_devices,
                "{variable}"
            );
        }
    }

    #[test]
    fn a_conf_is_read_as_people_save_it() {
        let home = |text: &[u8]| read("ucx.conf", text, "HOME", "@");
        for text in [
            &b"\xef\xbb\xbfUCX_NET_DEVICES=eth0\r\nUCX_TLS=tcp\r\n"[..],
            b"# caf\xe9\n[site]\n  UCX_NET_DEVICES = mlx5_0:1\nUCX_TLS: tcp ; no rc, no ib",
        ] {
            assert!(home(text).names_devices && home(text).shuns_rdma);
        }
        let long = "# tuning\n".repeat(1000) + "UCX_NET_DEVICES=eth0";
        assert!(home(long.as_bytes()).names_devices);
        let commented =
            home(b"#UCX_NET_DEVICES=eth0\n; UCX_TLS=tcp\nUCX_SHM_DEVICES=all\nUCX_TLS=rc ; fast");
        assert!(!commented.names_devices && !commented.shuns_rdma);
    }
}

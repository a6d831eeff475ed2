//! Each NVIDIA GPU's processes, which only NVML tells.
//!
//! A sick driver can hang or crash whoever calls it, so only a forked child loads the library. The
//! plugin never asks.

mod lists;
pub mod peers;
pub mod saved_peers;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpu_affinity_core::node::{Gpu, GpuIndex, GpuUsage, Vendor};
use gpu_affinity_core::sys::child::Child;
use gpu_affinity_core::sys::{Directory, Files, Pid, Process, child, process};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError as Code;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const LIBRARY: &str = "libnvidia-ml.so.1";
/// The start of the name of MPS's server, which holds a context for its clients on each GPU.
const MPS_SERVER: &str = "nvidia-cuda-mps";
/// From this version on, the driver names each process by its number in the caller's PID namespace.
const TRANSLATES_PIDS: [u32; 2] = [535, 129];

/// Why NVML gave no answer.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum NvmlError {
    /// NVML is absent or does not work.
    #[error("NVML is unavailable: {0}")]
    Unavailable(String),
    /// NVML hung, crashed or was denied permission. It might otherwise have answered.
    #[error("NVML did not answer: {0}")]
    Silent(String),
}

impl From<io::Error> for NvmlError {
    fn from(error: io::Error) -> Self {
        Self::Silent(error.to_string())
    }
}

/// A call to NVML that is under way in a child. Dropping it kills the child.
#[derive(Debug)]
pub struct Query<T> {
    child: Child,
    started: Instant,
    limit: Duration,
    answer: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Query<T> {
    /// The child takes the first NVML that starts: from `library_path`, or else the loader's own.
    fn start(
        limit: Duration,
        library_path: &str,
        ask: impl FnOnce(&Nvml, &OsStr) -> Result<T, Code>,
    ) -> Result<Self, NvmlError> {
        let explain = |code: Code| match code {
            Code::NoPermission | Code::Timeout => NvmlError::Silent(code.to_string()),
            _ => NvmlError::Unavailable(code.to_string()),
        };
        let load = |file: PathBuf| {
            let nvml = Nvml::builder().lib_path(file.as_os_str()).init()?;
            Ok((nvml, file))
        };
        let work = || {
            let directories = library_path
                .split(':')
                .map(Path::new)
                .filter(|it| it.is_absolute());
            let named = directories.flat_map(|it| load(it.join(LIBRARY))).next();
            let loaded = named.map_or_else(|| load(LIBRARY.into()), Ok);
            child::answer(
                &loaded
                    .and_then(|(nvml, file)| ask(&nvml, file.as_os_str()))
                    .map_err(explain),
            );
        };
        Ok(Self {
            child: Child::fork(&[], work)?,
            started: Instant::now(),
            limit,
            answer: PhantomData,
        })
    }

    /// Whether the child has ended or is out of time, so that [`Query::wait`] returns at once.
    pub fn is_over(&mut self) -> bool {
        self.child.status().is_some() || self.started.elapsed() >= self.limit
    }

    /// Waits for the answer, until the time limit.
    pub fn wait(mut self) -> Result<T, NvmlError> {
        let late = |_| NvmlError::Silent(format!("there was no answer in {:?}", self.limit));
        let left = self.limit.saturating_sub(self.started.elapsed());
        self.child.wait(left).map_err(late)?;
        self.child.result(Duration::ZERO)?
    }
}

/// Fails if the driver's pids cannot be trusted. An older driver gives the host's pids, which in a pod
/// belong to other processes or to none.
fn check_pids_are_ours(files: &dyn Files) -> Result<(), NvmlError> {
    if !process::in_pid_namespace(files) {
        return Ok(());
    }
    let version = files.text("sys/module/nvidia/version").unwrap_or_default();
    let numbers: Vec<u32> = version.split('.').map_while(|it| it.parse().ok()).collect();
    if numbers.is_empty() || numbers[..] >= TRANSLATES_PIDS[..] {
        return Ok(());
    }
    Err(NvmlError::Silent(format!(
        "driver {version} cannot name the processes of a PID namespace"
    )))
}

/// NVML's lists of processes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Accounts {
    /// What each process holds, by its number in the caller's PID namespace.
    pub processes: BTreeMap<Pid, Vec<GpuUsage>>,
    /// The GPUs that NVML gave an error for. Any process may be using them.
    pub unknown: Vec<GpuIndex>,
}

impl Accounts {
    /// Begins to ask about those of a machine's `gpus` that are NVIDIA's and are `wanted`.
    /// `library_path` is a job's `LD_LIBRARY_PATH`, and only a caller that runs as the job's user may pass it.
    pub fn ask(
        gpus: &[Gpu],
        wanted: impl Fn(GpuIndex) -> bool,
        library_path: &str,
        limit: Duration,
    ) -> Result<Query<Self>, NvmlError> {
        check_pids_are_ours(&Directory::live())?;
        let is_asked =
            |(gpu, found): &(GpuIndex, &Gpu)| wanted(*gpu) && found.vendor() == Vendor::Nvidia;
        let is_server =
            |pid| Process::read(&Directory::live(), pid).is_some_and(|it| it.name == MPS_SERVER);
        Query::start(limit, library_path, |nvml, library| {
            let mut accounts = Self::default();
            for (gpu, found) in (0..).map(GpuIndex).zip(gpus).filter(is_asked) {
                let device = nvml.device_by_pci_bus_id(found.pci.address.to_string());
                let Some(listed) = device.ok().and_then(|it| lists::processes(library, &it)) else {
                    accounts.unknown.push(gpu);
                    continue;
                };
                for (pid, bytes) in listed.into_iter().filter(|it| !is_server(it.0)) {
                    accounts
                        .processes
                        .entry(pid)
                        .or_default()
                        .push(GpuUsage { gpu, bytes });
                }
            }
            Ok(accounts)
        })
    }
}

//! AMD's real runtimes, ROCr and HIP, on a simulated machine.
//!
//! Both take their devices from KFD's topology in sysfs. A program runs in a mount namespace with
//! the machine's tree over `/sys`, and `rocm/driver.c` answers for the kernel's driver. The CPUs
//! stay the host's, so that the program can bind to them. Only the list of devices is real:
//! no GPU code can run.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Machine, conda};

const PACKAGES: [&str; 2] = ["rocr-runtime=6.3.3", "hip-runtime-amd=6.3.3"];

/// Run by `sh`, with the tree, the stand-in for the driver, the libraries, and then the command.
const ENTER: &str = r#"
    mount --rbind /sys/devices/system "$1/sys/devices/system"
    mount --rbind /dev "$1/host-dev"
    mount --rbind "$1/sys" /sys
    mount --rbind "$1/dev" /dev
    export LD_PRELOAD="$2" LD_LIBRARY_PATH="$3"
    shift 3
    exec "$@"
"#;

/// What the runtimes read of a GPU and the test kit's trees lack, with an MI250X's values.
const GPU_PROPERTIES: &str = "max_waves_per_simd 8\nlds_size_in_kb 64\nwave_front_size 64\n\
    max_slots_scratch_cu 32\nnum_sdma_engines 2\nnum_sdma_queues_per_engine 8\nnum_cp_queues 24\n\
    max_engine_clk_fcompute 1700\ncapability 746037888\n";

/// The installed runtimes.
#[derive(Debug)]
pub struct Rocm {
    prefix: PathBuf,
    built: TempDir,
}

/// A machine that programs can run on.
#[derive(Debug)]
pub struct Host<'a> {
    rocm: &'a Rocm,
    tree: TempDir,
}

/// What [`Rocm::lister`] saw. A GPU is a PCI address, with a partition's number as its function.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listing {
    /// HIP's devices, by device number.
    pub hip: Vec<String>,
    /// ROCr's GPUs, in its order.
    pub rocr: Vec<String>,
    /// `GPU_AFFINITY_DEVICES`.
    pub own: Option<String>,
    /// `GPU_AFFINITY_GPUS`.
    pub planned: Option<String>,
}

impl Rocm {
    /// Installs the runtimes once. Where they cannot run, says that `test` was skipped.
    pub fn new(test: &str) -> Option<Self> {
        let mounts = unshared("mount --rbind /dev /dev").output();
        let obstacle = match mounts.is_ok_and(|output| output.status.success()) {
            _ if !cfg!(target_arch = "x86_64") => Some("conda-forge has ROCm only for x86-64"),
            false => Some("this user may not make a mount namespace"),
            true => None,
        };
        if let Some(why) = obstacle {
            let _ = writeln!(std::io::stderr(), "{test}: skipped, since {why}");
            return None;
        }
        let rocm = Self {
            prefix: conda::environment(test, &PACKAGES)?,
            built: tempfile::tempdir().expect("a temporary directory"),
        };
        // The kernel's header for KFD includes <drm/drm.h>, which Debian 12 leaves to libdrm.
        let drm = rocm.built.path().join("drm");
        symlink(rocm.prefix.join("include/libdrm"), drm).expect("a link");
        rocm.compile("driver", include_str!("rocm/driver.c"), "-shared -fPIC");
        let libraries = "-Wl,--allow-shlib-undefined -lamdhip64 -lhsa-runtime64";
        rocm.compile("list", include_str!("rocm/list.c"), libraries);
        Some(rocm)
    }

    fn compile(&self, name: &str, source: &str, options: &str) {
        let file = self.built.path().join(name).with_extension("c");
        fs::write(&file, source).expect("a writable directory");
        let mut cc = Command::new("cc");
        cc.current_dir(&self.built)
            .arg(file)
            .args(["-I.", "-o", name]);
        cc.arg("-I").arg(self.prefix.join("include"));
        cc.arg("-L").arg(self.prefix.join("lib"));
        succeed(cc.args(options.split(' ')));
    }

    /// A program that prints what [`Listing::of`] reads.
    pub fn lister(&self) -> PathBuf {
        self.built.path().join("list")
    }

    /// Writes the machine's devices. KFD's node numbers must have no gap, and start after the
    /// NUMA nodes'. Each GPU can be opened.
    pub fn host(&self, machine: &Machine) -> Host<'_> {
        let tree = tempfile::tempdir().expect("a temporary directory");
        machine.write_devices(tree.path());
        complete(tree.path()).expect("a writable tree");
        Host { rocm: self, tree }
    }
}

impl Host<'_> {
    /// Takes a GPU's render node away, as a container does with those of other jobs.
    pub fn hide(&self, render_minor: u32) {
        let node = format!("dev/dri/renderD{render_minor}");
        fs::remove_file(self.tree.path().join(node)).expect("a GPU's render node");
    }

    /// Runs a program on this machine, with the runtimes on its library path and no variable of
    /// the caller's but `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = unshared(ENTER);
        command.arg(self.tree.path());
        command.arg(self.rocm.built.path().join("driver"));
        command.arg(self.rocm.prefix.join("lib")).arg(program);
        command
    }
}

impl Listing {
    /// Runs a command that ends in [`Rocm::lister`].
    pub fn of(command: &mut Command) -> Self {
        let text = succeed(command);
        let values = |key| {
            let lines = text.lines().filter_map(|line| line.strip_prefix(key));
            lines.map(str::to_owned).collect::<Vec<_>>()
        };
        Self {
            hip: values("hip "),
            rocr: values("rocr "),
            own: values("own ").pop(),
            planned: values("planned ").pop(),
        }
    }
}

/// Adds the device files, and the parts of KFD's topology that only the runtimes read.
fn complete(tree: &Path) -> std::io::Result<()> {
    for directory in ["sys/devices/system", "dev/dri", "dev/shm", "host-dev"] {
        fs::create_dir_all(tree.join(directory))?;
    }
    let device = |name: &str, real: &str| {
        symlink(
            tree.join("host-dev").join(real),
            tree.join("dev").join(name),
        )
    };
    for name in ["null", "zero", "urandom"] {
        device(name, name)?;
    }
    // The runtimes map memory from the driver's files, which /dev/zero also allows.
    device("kfd", "zero")?;

    let topology = tree.join("sys/class/kfd/kfd/topology");
    fs::write(topology.join("system_properties"), "platform_oem 0\n")?;
    for node in fs::read_dir(topology.join("nodes"))? {
        let node = node?.path();
        let properties = fs::read_to_string(node.join("properties"))?;
        let mut lines = properties.lines();
        let minor = lines.find_map(|line| line.strip_prefix("drm_render_minor "));
        let (properties, heap) = match minor.filter(|&minor| minor != "0") {
            Some(minor) => {
                device(&format!("dri/renderD{minor}"), "zero")?;
                (format!("{properties}{GPU_PROPERTIES}"), 1)
            }
            None => (format!("{properties}mem_banks_count 1\n"), 0),
        };
        fs::write(node.join("properties"), properties)?;
        fs::create_dir_all(node.join("mem_banks/0"))?;
        let bank = format!("heap_type {heap}\nsize_in_bytes {}\n", 1u64 << 30);
        fs::write(node.join("mem_banks/0/properties"), bank)?;
    }
    Ok(())
}

fn unshared(script: &str) -> Command {
    let mut command = Command::new("unshare");
    command.env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.args(["--map-root-user", "--mount", "sh", "-ec", script, "sh"]);
    command
}

fn succeed(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?}: {}\n{said}",
        output.status
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

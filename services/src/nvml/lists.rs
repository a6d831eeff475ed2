//! NVML's lists of a GPU's processes. They are called directly, because nvml-wrapper offers only the
//! least reliable version of the call.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_int, c_uint, c_void};

use libloading::Library;
use nvml_wrapper::Device;

/// More processes than any GPU can serve.
const MOST: usize = 1024;

/// `nvmlProcessInfo_v2_t` of nvml.h.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessInfo {
    pid: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

type List = unsafe extern "C" fn(*mut c_void, *mut c_uint, *mut ProcessInfo) -> c_int;

/// The pid of each process on a device, with the bytes of GPU memory that it holds, if known.
/// `library` is the name under which NVML was loaded. `None` if NVML gives an error.
pub(super) fn processes(library: &OsStr, device: &Device) -> Option<Vec<(i32, Option<u64>)>> {
    // SAFETY: the library is loaded already, so none of its code runs.
    let library = unsafe { Library::new(library) }.ok()?;
    let call = |name: String| {
        // SAFETY: the type is that of nvml.h.
        let function = unsafe { library.get::<List>(name.as_bytes()) }.ok()?;
        // SAFETY: the handle is used only while `device` lives.
        let handle = unsafe { device.handle() };
        // Drivers 535.43 to 535.86 write entries of 32 bytes for `_v3`, hence the spare room.
        let mut entries = vec![ProcessInfo::default(); 2 * MOST];
        let mut count = MOST as c_uint;
        // SAFETY: NVML writes `count`, and at most that many entries.
        let code = unsafe { function(handle.cast(), &mut count, entries.as_mut_ptr()) };
        entries.truncate(count as usize);
        if code == 0 && entries.len() < MOST {
            Some(entries)
        } else {
            None
        }
    };
    // `_v2` has been the same since CUDA 11.1. `_v3` has been missing, and has changed its layout.
    let list = |kind| {
        [2, 3]
            .iter()
            .find_map(|version| call(format!("nvmlDeviceGet{kind}RunningProcesses_v{version}")))
    };
    let mut all = list("Compute")?;
    // A GPU older than Volta gives an error for MPS's clients.
    all.extend(list("MPSCompute").unwrap_or_default());
    let pid_and_bytes = |process: ProcessInfo| {
        let bytes = if process.bytes == u64::MAX {
            None
        } else {
            Some(process.bytes)
        };
        (process.pid as i32, bytes)
    };
    Some(all.into_iter().map(pid_and_bytes).collect())
}

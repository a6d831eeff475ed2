//! CUDA's driver API and AMD's HIP, loaded at run time. Neither needs a toolkit.
//!
//! The functions used here take the same arguments in both, and are the same from ROCm 5 to 7.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use gpu_affinity_core::node::Vendor;
use gpu_affinity_core::sys::Changes;
use libloading::Library;

use super::pages::Pages;

/// The error is a message for the user, in the runtime's own words where it has any.
pub type Result<T> = std::result::Result<T, String>;
type Pointer = *mut c_void;

/// Two of cuda.h's error codes.
const CUDA_NOT_PERMITTED: c_int = 800;
const CUDA_NOT_SUPPORTED: c_int = 801;

/// A vendor's runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Api {
    Cuda,
    Hip,
}

/// The direction of a copy between the host and a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToGpu,
    FromGpu,
}

impl Api {
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Cuda => Vendor::Nvidia,
            Self::Hip => Vendor::Amd,
        }
    }

    /// Of two names for the same thing, the one that this runtime uses.
    pub fn choose(self, cuda: &'static str, hip: &'static str) -> &'static str {
        match self {
            Self::Cuda => cuda,
            Self::Hip => hip,
        }
    }

    /// Loads the runtime's library. CUDA is loaded by its versioned name, since a toolkit's `libcuda.so` is a stub.
    /// HIP is tried under several names and in ROCm's directory, since the unversioned name comes only with its
    /// development package, and ROCm is often not on the loader's path.
    fn load(self) -> Result<Library> {
        // SAFETY: this runs the initialisers of the vendor's library, which is what it is for.
        let open = |path: &PathBuf| unsafe { Library::new(path) };
        if self == Self::Cuda {
            let why = "libcuda.so.1 cannot be loaded; it comes with NVIDIA's driver";
            return open(&"libcuda.so.1".into()).or(Err(why.into()));
        }
        let rocm = std::env::var_os("ROCM_PATH").map_or("/opt/rocm".into(), PathBuf::from);
        let mut why = "load the ROCm module, or set ROCM_PATH".to_owned();
        for directory in [PathBuf::new(), rocm.join("lib")] {
            for version in ["", ".7", ".6", ".5"] {
                let path = directory.join(format!("libamdhip64.so{version}"));
                match open(&path) {
                    Ok(library) => return Ok(library),
                    Err(error) if path.is_absolute() && path.exists() => why = error.to_string(),
                    Err(_) => {}
                }
            }
        }
        Err(format!("libamdhip64.so cannot be loaded; {why}"))
    }
}

/// Calls a function by its CUDA name or its HIP name, and names the function in the error. A `_` in place of a name
/// means that this runtime needs no such call. Each argument is given with its C type.
macro_rules! call {
    ($runtime:expr, $cuda:tt | $hip:tt ($($argument:expr => $type:ty),*)) => {
        match $runtime.api.choose(stringify!($cuda), stringify!($hip)) {
            "_" => Ok(()),
            name => $runtime.find::<unsafe extern "C" fn($($type),*) -> c_int>(name).and_then(|function| {
                // SAFETY: each pointer is to a live local, to a buffer of at least the size given, or
                // is a handle that the runtime gave and that has not been freed.
                $runtime.check(name, unsafe { function($($argument),*) })
            }),
        }
    };
}

/// A runtime that has started. It is never unloaded, since it has threads of its own.
pub struct Runtime {
    api: Api,
    library: &'static Library,
}

impl Runtime {
    /// Applies `changes` to the environment, and starts the runtime. Call this only in a child that has just been
    /// forked.
    pub fn start(api: Api, changes: &Changes) -> Result<Self> {
        for (name, value) in changes {
            match value {
                // SAFETY: such a child has no other thread that could read its variables.
                Some(value) => unsafe { std::env::set_var(name, value) },
                // SAFETY: as above, there is no other thread.
                None => unsafe { std::env::remove_var(name) },
            }
        }
        let library = Box::leak(api.load()?.into());
        let runtime = Self { api, library };
        call!(runtime, cuInit | _ (0 => c_uint)).map(|()| runtime)
    }

    fn find<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the callers' types are those of cuda.h and hip_runtime_api.h.
        let found = unsafe { self.library.get::<F>(name.as_bytes()) };
        found.map(|it| *it).map_err(|error| error.to_string())
    }

    /// Turns the return code of the function `name` into an error message, unless the code is 0.
    fn check(&self, name: &str, code: c_int) -> Result<()> {
        type Cuda = extern "C" fn(c_int, &mut *const c_char) -> c_int;
        type Hip = extern "C" fn(c_int) -> *const c_char;
        if code == 0 {
            return Ok(());
        }
        let mut words = null();
        match self.api {
            Api::Cuda => {
                self.find::<Cuda>("cuGetErrorString")?(code, &mut words);
            }
            Api::Hip => words = self.find::<Hip>("hipGetErrorString")?(code),
        }
        // SAFETY: a string that either runtime gives is constant.
        let words = (!words.is_null()).then(|| unsafe { CStr::from_ptr(words) }.to_string_lossy());
        let words = words.unwrap_or(format!("error {code}").into());
        let cause = match (name, code) {
            ("cuMemHostRegister_v2", CUDA_NOT_PERMITTED | CUDA_NOT_SUPPORTED) => {
                "; a GPU forbids this call under confidential computing"
            }
            _ => "",
        };
        Err(format!("{name}: {words}{cause}"))
    }

    /// CUDA's handle for a device number. HIP uses the number itself.
    fn handle(&self, number: c_int) -> Result<c_int> {
        let mut device = number;
        call!(self, cuDeviceGet | _ (&mut device => *mut c_int, number => c_int)).map(|()| device)
    }

    /// The PCI address of each device, by device number.
    pub fn devices(&self) -> Result<Vec<String>> {
        let mut count = 0;
        call!(self, cuDeviceGetCount | hipGetDeviceCount (&mut count => *mut c_int))?;
        if count == 0 {
            return Err("the runtime lists no device".into());
        }
        let address = |number| {
            let device = self.handle(number)?;
            let mut text = [0u8; 32];
            call!(self, cuDeviceGetPCIBusId | hipDeviceGetPCIBusId
                (text.as_mut_ptr() => *mut u8, 31 => c_int, device => c_int))?;
            let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
            Ok(text.to_string_lossy().to_lowercase())
        };
        (0..count).map(address).collect()
    }

    /// The driver's version, as the runtime numbers it.
    pub fn version(&self) -> Result<c_int> {
        let mut version = 0;
        call!(self, cuDriverGetVersion | hipDriverGetVersion (&mut version => *mut c_int))?;
        Ok(version)
    }

    /// Whether the first device may reach the second's memory.
    pub fn offers_peer_access(&self, from: usize, to: usize) -> Result<bool> {
        let from = self.handle(from as c_int)?;
        let to = self.handle(to as c_int)?;
        let mut may = 0;
        call!(self, cuDeviceCanAccessPeer | hipDeviceCanAccessPeer
            (&mut may => *mut c_int, from => c_int, to => c_int))?;
        Ok(may != 0)
    }

    /// Selects a device, and allocates `bytes` on it.
    pub fn open(&self, number: usize, bytes: usize) -> Result<Device<'_>> {
        let handle = self.handle(number as c_int)?;
        let mut context = null_mut();
        call!(self, cuDevicePrimaryCtxRetain | _ (&mut context => *mut Pointer, handle => c_int))?;
        let mut device = Device {
            runtime: self,
            handle,
            context,
            buffer: null_mut(),
            bytes,
            events: [null_mut(); 2],
            pinned: Vec::new(),
        };
        device.select()?;
        call!(self, cuMemAlloc_v2 | hipMalloc (&mut device.buffer => *mut Pointer, bytes => usize))?;
        for event in &mut device.events {
            call!(self, cuEventCreate | _ (event => *mut Pointer, 0 => c_uint))?;
            call!(self, _ | hipEventCreate (event => *mut Pointer))?;
        }
        Ok(device)
    }
}

/// One device with its buffer. Dropping it frees the buffer, and unpins the host's pages.
pub struct Device<'a> {
    runtime: &'a Runtime,
    handle: c_int,
    context: Pointer,
    buffer: Pointer,
    bytes: usize,
    events: [Pointer; 2],
    pinned: Vec<&'a Pages>,
}

impl<'a> Device<'a> {
    /// Pins pages where they are. The runtimes' own allocators would choose a NUMA node themselves.
    pub fn pin(&mut self, pages: &'a Pages) -> Result<()> {
        call!(self.runtime, cuMemHostRegister_v2 | hipHostRegister
            (pages.start() => Pointer, pages.bytes => usize, 0 => c_uint))?;
        self.pinned.push(pages);
        Ok(())
    }

    /// Has the runtime's own allocator pin and fill host memory, which stays until the process ends.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<()> {
        let mut start: Pointer = null_mut();
        call!(self.runtime, cuMemHostAlloc | hipHostMalloc
            (&mut start => *mut Pointer, bytes => usize, 0 => c_uint))?;
        // SAFETY: the runtime has just given this many bytes.
        unsafe { start.write_bytes(1, bytes) };
        Ok(())
    }

    fn select(&self) -> Result<()> {
        call!(self.runtime, cuCtxSetCurrent | _ (self.context => Pointer))?;
        call!(self.runtime, _ | hipSetDevice (self.handle => c_int))
    }

    /// Copies `data` to the start of the device's buffer, and waits until that is done.
    pub fn write(&self, data: &[u8]) -> Result<()> {
        self.select()?;
        call!(self.runtime, cuMemcpyHtoD_v2 | hipMemcpyHtoD
            (self.buffer => Pointer, data.as_ptr() => *const u8, data.len().min(self.bytes) => usize))?;
        call!(self.runtime, cuCtxSynchronize | hipDeviceSynchronize())
    }

    /// Copies the device's whole buffer to the host.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut data = vec![0; self.bytes];
        self.select()?;
        call!(self.runtime, cuMemcpyDtoH_v2 | hipMemcpyDtoH
            (data.as_mut_ptr() => *mut u8, self.buffer => Pointer, self.bytes => usize))?;
        Ok(data)
    }

    /// Lets this device reach the peer's memory. Without that, a copy would go through the host's memory.
    pub fn enable_access_to(&self, peer: &Self) -> Result<()> {
        self.select()?;
        call!(self.runtime, cuCtxEnablePeerAccess | _ (peer.context => Pointer, 0 => c_uint))?;
        call!(self.runtime, _ | hipDeviceEnablePeerAccess (peer.handle => c_int, 0 => c_uint))
    }

    /// The milliseconds that it takes to copy one device's buffer into another's. `self` makes the copy: it writes
    /// to its peer if it is `from`, and reads from its peer if it is `to`.
    pub fn time_peer_copy(&self, from: &Self, to: &Self) -> Result<f32> {
        let runtime = self.runtime;
        let bytes = from.bytes.min(to.bytes);
        self.timed(1, |stream| {
            call!(runtime, cuMemcpyPeerAsync | _ (to.buffer => Pointer, to.context => Pointer,
                from.buffer => Pointer, from.context => Pointer, bytes => usize, stream => Pointer))?;
            call!(runtime, _ | hipMemcpyPeerAsync (to.buffer => Pointer, to.handle => c_int,
                from.buffer => Pointer, from.handle => c_int, bytes => usize, stream => Pointer))
        })
    }

    /// The milliseconds that `count` whole copies to or from the host take.
    pub fn time(&self, pages: &Pages, direction: Direction, count: usize) -> Result<f32> {
        let runtime = self.runtime;
        let host = pages.start();
        let bytes = self.bytes.min(pages.bytes);
        self.timed(count, |stream| match direction {
            Direction::ToGpu => call!(runtime, cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync
                (self.buffer => Pointer, host => Pointer, bytes => usize, stream => Pointer)),
            Direction::FromGpu => call!(runtime, cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync
                (host => Pointer, self.buffer => Pointer, bytes => usize, stream => Pointer)),
        })
    }

    /// The milliseconds that `count` calls of `copy` take, by the GPU's own clock.
    fn timed(&self, count: usize, copy: impl Fn(Pointer) -> Result<()>) -> Result<f32> {
        let runtime = self.runtime;
        let [start, end] = self.events;
        let stream = null_mut();
        let mut milliseconds = 0.0;
        self.select()?;
        call!(runtime, cuEventRecord | hipEventRecord (start => Pointer, stream => Pointer))?;
        for _ in 0..count {
            copy(stream)?;
        }
        call!(runtime, cuEventRecord | hipEventRecord (end => Pointer, stream => Pointer))?;
        call!(runtime, cuEventSynchronize | hipEventSynchronize (end => Pointer))?;
        call!(runtime, cuEventElapsedTime | hipEventElapsedTime
            (&mut milliseconds => *mut f32, start => Pointer, end => Pointer))?;
        Ok(milliseconds)
    }
}

/// The bandwidth of a copy, in GB/s.
pub fn rate(bytes: usize, milliseconds: f32) -> Result<f64> {
    if milliseconds.is_normal() && milliseconds > 0.0 {
        Ok(bytes as f64 / f64::from(milliseconds) / 1e6)
    } else {
        Err(format!("the runtime timed the copies at {milliseconds} ms"))
    }
}

impl Drop for Device<'_> {
    fn drop(&mut self) {
        let runtime = self.runtime;
        let _ = self.select();
        for pages in &self.pinned {
            let _ =
                call!(runtime, cuMemHostUnregister | hipHostUnregister (pages.start() => Pointer));
        }
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            let _ = call!(runtime, _ | hipEventDestroy (event => Pointer));
        }
        // CUDA's buffer and events go with its context.
        let _ = call!(runtime, _ | hipFree (self.buffer => Pointer));
        let _ = call!(runtime, cuDevicePrimaryCtxRelease_v2 | _ (self.handle => c_int));
    }
}

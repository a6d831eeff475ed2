//! AMD's HIP. The functions used here are the same from ROCm 5 to 7.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;

use libloading::Library;

use super::pages::Pages;
use super::runtime::{self, Device, Direction, Result, Runtime};

/// The name without a version comes only with the development package.
const NAMES: [&str; 4] = [
    "libamdhip64.so",
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so.5",
];

type Pointer = *mut c_void;

/// Declares [`Hip`], with a field for each function. All are looked up when it loads.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Hip {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Hip {
            fn bind(library: &'static Library) -> std::result::Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the types are those of hip_runtime_api.h.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)*
                })
            }
        }
    };
}

functions! {
    hipGetErrorString(c_int) -> *const c_char;
    hipGetDeviceCount(*mut c_int) -> c_int;
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> c_int;
    hipSetDevice(c_int) -> c_int;
    hipMalloc(*mut Pointer, usize) -> c_int;
    hipFree(Pointer) -> c_int;
    hipHostRegister(Pointer, usize, c_uint) -> c_int;
    hipHostUnregister(Pointer) -> c_int;
    hipMemcpyHtoDAsync(Pointer, Pointer, usize, Pointer) -> c_int;
    hipMemcpyDtoHAsync(Pointer, Pointer, usize, Pointer) -> c_int;
    hipEventCreate(*mut Pointer) -> c_int;
    hipEventDestroy(Pointer) -> c_int;
    hipEventRecord(Pointer, Pointer) -> c_int;
    hipEventSynchronize(Pointer) -> c_int;
    hipEventElapsedTime(*mut f32, Pointer, Pointer) -> c_int;
}

/// Calls a function of the runtime, and names it in the error.
macro_rules! call {
    ($hip:expr, $function:ident($($argument:expr),*)) => {{
        // SAFETY: each pointer is to a live local, to `Pages` of at least the size given, or is a
        // handle that the runtime gave and that has not been freed.
        let code = unsafe { ($hip.$function)($($argument),*) };
        $hip.check(stringify!($function), code)
    }};
}

impl Hip {
    /// Looks on the loader's path, and then where ROCm is installed.
    pub fn start() -> Result<Self> {
        let rocm = std::env::var_os("ROCM_PATH").map_or("/opt/rocm".into(), PathBuf::from);
        let paths = [PathBuf::new(), rocm.join("lib")]
            .into_iter()
            .flat_map(|directory| NAMES.map(|name| directory.join(name)));
        let mut why = "load the ROCm module, or set ROCM_PATH".to_owned();
        for path in paths {
            // SAFETY: this runs the initialisers of AMD's library, which is what it is for.
            match unsafe { Library::new(&path) } {
                // Never unloaded, since the runtime has threads of its own.
                Ok(library) => {
                    return Self::bind(Box::leak(library.into())).map_err(|it| it.to_string());
                }
                Err(error) if path.is_absolute() && path.exists() => why = error.to_string(),
                Err(_) => {}
            }
        }
        Err(format!("{} cannot be loaded; {why}", NAMES[0]))
    }

    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: it takes any number.
        let words = unsafe { (self.hipGetErrorString)(code) };
        // SAFETY: it returns a constant string, also for a number that it does not know.
        let words = unsafe { CStr::from_ptr(words) };
        Err(format!("{function}: {}", words.to_string_lossy()))
    }
}

impl Runtime for Hip {
    fn devices(&self) -> Result<Vec<String>> {
        let mut count = 0;
        call!(self, hipGetDeviceCount(&mut count))?;
        let address = |device| {
            let mut text = [0u8; 32];
            call!(
                self,
                hipDeviceGetPCIBusId(text.as_mut_ptr().cast(), 32, device)
            )?;
            Ok(runtime::text(&text))
        };
        (0..count).map(address).collect()
    }

    fn open(&self, device: usize, bytes: usize) -> Result<Box<dyn Device<'_> + '_>> {
        call!(self, hipSetDevice(device as c_int))?;
        let mut opened = Selected {
            hip: self,
            buffer: null_mut(),
            bytes,
            events: [null_mut(); 2],
            pinned: Vec::new(),
        };
        call!(self, hipMalloc(&mut opened.buffer, bytes))?;
        for event in &mut opened.events {
            call!(self, hipEventCreate(event))?;
        }
        Ok(Box::new(opened))
    }
}

struct Selected<'a> {
    hip: &'a Hip,
    buffer: Pointer,
    bytes: usize,
    events: [Pointer; 2],
    pinned: Vec<&'a Pages>,
}

impl<'a> Device<'a> for Selected<'a> {
    fn pin(&mut self, pages: &'a Pages) -> Result<()> {
        call!(self.hip, hipHostRegister(pages.start(), pages.bytes(), 0))?;
        self.pinned.push(pages);
        Ok(())
    }

    fn time(&self, pages: &Pages, direction: Direction, count: usize) -> Result<f32> {
        let (hip, [start, end], stream) = (self.hip, self.events, null_mut());
        let (host, bytes) = (pages.start(), self.bytes.min(pages.bytes()));
        call!(hip, hipEventRecord(start, stream))?;
        for _ in 0..count {
            match direction {
                Direction::ToGpu => {
                    call!(hip, hipMemcpyHtoDAsync(self.buffer, host, bytes, stream))
                }
                Direction::FromGpu => {
                    call!(hip, hipMemcpyDtoHAsync(host, self.buffer, bytes, stream))
                }
            }?;
        }
        call!(hip, hipEventRecord(end, stream))?;
        call!(hip, hipEventSynchronize(end))?;
        let mut milliseconds = 0.0;
        call!(hip, hipEventElapsedTime(&mut milliseconds, start, end)).map(|()| milliseconds)
    }
}

impl Drop for Selected<'_> {
    fn drop(&mut self) {
        for pages in &self.pinned {
            let _ = call!(self.hip, hipHostUnregister(pages.start()));
        }
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            let _ = call!(self.hip, hipEventDestroy(event));
        }
        let _ = call!(self.hip, hipFree(self.buffer));
    }
}

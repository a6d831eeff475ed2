//! CUDA's driver API, which comes with NVIDIA's driver and needs no toolkit.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice, CUdeviceptr, CUevent, CUresult};

use super::pages::Pages;
use super::runtime::{self, Device, Direction, Result, Runtime};

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: each pointer is to a live local, to `Pages` of at least the size given, or is a
        // handle that the driver gave and that has not been freed.
        let code = unsafe { sys::$function($($argument),*) };
        check(stringify!($function), code)
    }};
}

fn check(function: &str, code: CUresult) -> Result<()> {
    code.result().map_err(|error| {
        let words = error.error_string().unwrap_or(c"unknown error");
        format!("{function}: {}", words.to_string_lossy())
    })
}

pub struct Cuda(());

impl Cuda {
    pub fn start() -> Result<Self> {
        // SAFETY: this runs the initialisers of NVIDIA's library, which is what it is for.
        if !unsafe { sys::is_culib_present() } {
            return Err("libcuda.so.1 cannot be loaded; it comes with NVIDIA's driver".into());
        }
        call!(cuInit(0)).map(Self)
    }
}

fn handle(number: usize) -> Result<CUdevice> {
    let mut device = 0;
    call!(cuDeviceGet(&mut device, number as i32)).map(|()| device)
}

impl Runtime for Cuda {
    fn devices(&self) -> Result<Vec<String>> {
        let mut count = 0;
        call!(cuDeviceGetCount(&mut count))?;
        let address = |number| {
            let (device, mut text) = (handle(number)?, [0u8; 32]);
            call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 32, device))?;
            Ok(runtime::text(&text))
        };
        (0..count as usize).map(address).collect()
    }

    fn open(&self, number: usize, bytes: usize) -> Result<Box<dyn Device<'_> + '_>> {
        let (device, mut context) = (handle(number)?, null_mut());
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        let mut opened = Context {
            device,
            buffer: 0,
            bytes,
            events: [null_mut(); 2],
            pinned: Vec::new(),
        };
        call!(cuCtxSetCurrent(context))?;
        call!(cuMemAlloc_v2(&mut opened.buffer, bytes))?;
        for event in &mut opened.events {
            call!(cuEventCreate(event, 0))?;
        }
        Ok(Box::new(opened))
    }
}

struct Context<'a> {
    device: CUdevice,
    buffer: CUdeviceptr,
    bytes: usize,
    events: [CUevent; 2],
    pinned: Vec<&'a Pages>,
}

impl<'a> Device<'a> for Context<'a> {
    fn pin(&mut self, pages: &'a Pages) -> Result<()> {
        call!(cuMemHostRegister_v2(pages.start(), pages.bytes(), 0))?;
        self.pinned.push(pages);
        Ok(())
    }

    fn time(&self, pages: &Pages, direction: Direction, count: usize) -> Result<f32> {
        let ([start, end], stream) = (self.events, null_mut());
        let (host, bytes) = (pages.start(), self.bytes.min(pages.bytes()));
        call!(cuEventRecord(start, stream))?;
        for _ in 0..count {
            match direction {
                Direction::ToGpu => call!(cuMemcpyHtoDAsync_v2(self.buffer, host, bytes, stream)),
                Direction::FromGpu => call!(cuMemcpyDtoHAsync_v2(host, self.buffer, bytes, stream)),
            }?;
        }
        call!(cuEventRecord(end, stream))?;
        call!(cuEventSynchronize(end))?;
        let mut milliseconds = 0.0;
        call!(cuEventElapsedTime(&mut milliseconds, start, end)).map(|()| milliseconds)
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        for pages in &self.pinned {
            let _ = call!(cuMemHostUnregister(pages.start()));
        }
        // The buffer and the events go with the context.
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

//! Host memory on one NUMA node.

use std::ffi::c_void;
use std::io;

use gpu_affinity_core::sys::calls::move_pages;
use gpu_affinity_core::sys::memory;
use gpu_affinity_core::sys::memory::MemoryPolicy;
use memmap2::{Advice, MmapMut, MmapRaw};

/// A buffer whose pages are all on one NUMA node.
pub struct Pages {
    map: MmapRaw,
    pub bytes: usize,
    pub numa: u32,
    /// Whether the machine has other NUMA nodes, on which pages could be instead.
    could_stray: bool,
}

impl Pages {
    /// Maps and fills `bytes` on a machine's only NUMA node. That needs none of the calls that a
    /// container may forbid.
    pub fn on_only(numa: u32, bytes: usize) -> io::Result<Self> {
        let mut map = MmapMut::map_anon(bytes)?;
        // The kernel may have no huge pages.
        let _ = map.advise(Advice::HugePage);
        map.fill(0x5a);
        Ok(Self {
            map: map.into(),
            bytes,
            numa,
            could_stray: false,
        })
    }

    /// Maps and fills `bytes` on one of several NUMA nodes. It fails if the kernel puts any page elsewhere.
    pub fn on(numa: u32, bytes: usize) -> io::Result<Self> {
        // Preferred and not bound, since binding to a full NUMA node would wake the OOM killer.
        memory::set(&MemoryPolicy::Preferred([numa].into_iter().collect()))?;
        let mut pages = Self::on_only(numa, bytes)?;
        pages.could_stray = true;
        // Any explicit policy keeps the kernel's NUMA balancing from moving the pages.
        memory::set(&MemoryPolicy::Local)?;
        pages.verify().map(|()| pages)
    }

    /// Whether this process is forbidden the calls that [`Pages::on`] needs. Neither probe changes
    /// anything, and seccomp filters treat `get_mempolicy` like `set_mempolicy`.
    pub fn placing_is_forbidden() -> bool {
        let errors = [memory::get().err(), move_pages(0, &[], None).err()];
        let mut errors = errors.into_iter().flatten();
        errors.any(|error| error.kind() == io::ErrorKind::PermissionDenied)
    }

    /// Asks the kernel where each page is, and fails if any is on another NUMA node.
    pub fn verify(&self) -> io::Result<()> {
        if !self.could_stray {
            return Ok(());
        }
        let start = self.start().addr();
        let addresses = (start..start + self.bytes).step_by(rustix::param::page_size());
        let found = move_pages(0, &Vec::from_iter(addresses), None)?;
        if found.iter().any(|&numa| numa != self.numa as i32) {
            return Err(io::Error::other(
                "the kernel put pages elsewhere; it may be full",
            ));
        }
        Ok(())
    }

    pub fn start(&self) -> *mut c_void {
        self.map.as_mut_ptr().cast()
    }
}

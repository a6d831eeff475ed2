//! Loads libhwloc only when an export is read.
//!
//! Linked in the usual way, it and its own libraries take a fifth of the time of a whole `plan`, and
//! every worker under `exec` would need them. The functions here take the place of those that
//! hwlocality calls, so the linker drops the dependency. If it comes to call another, the linker
//! brings the dependency back, and nothing else changes.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
use std::sync::LazyLock;

use libloading::Library;

/// The name that every release of hwloc 2 goes by.
const NAME: &str = "libhwloc.so.15";

// SAFETY: libhwloc runs no code of consequence when it is loaded.
static LIBRARY: LazyLock<Result<Library, libloading::Error>> =
    LazyLock::new(|| unsafe { Library::new(NAME) });

/// Must succeed before hwlocality is used.
pub(super) fn load() -> Result<&'static Library, String> {
    LIBRARY
        .as_ref()
        .map_err(|error| format!("reading an lstopo export needs hwloc 2: {error}"))
}

type Pointer = *mut c_void;

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
            let library = load().expect("loaded before use");
            // SAFETY: the signature is that of hwloc's header, and the library is never unloaded.
            let function = unsafe { library.get::<Function>(concat!(stringify!($name), "\0").as_bytes()) };
            let function = function.expect("hwloc 2.1 or later");
            // SAFETY: the caller keeps the contract of hwloc's function of the same name.
            unsafe { function($($argument),*) }
        }
    )*};
}

forward! {
    fn hwloc_get_api_version() -> c_uint;
    fn hwloc_topology_init(topology: Pointer) -> c_int;
    fn hwloc_topology_set_flags(topology: Pointer, flags: c_ulong) -> c_int;
    fn hwloc_topology_set_io_types_filter(topology: Pointer, filter: c_int) -> c_int;
    fn hwloc_topology_set_xmlbuffer(topology: Pointer, buffer: *const c_char, size: c_int) -> c_int;
    fn hwloc_topology_load(topology: Pointer) -> c_int;
    fn hwloc_topology_destroy(topology: Pointer);
    fn hwloc_topology_get_complete_nodeset(topology: Pointer) -> Pointer;
    fn hwloc_topology_get_depth(topology: Pointer) -> c_int;
    fn hwloc_get_depth_type(topology: Pointer, depth: c_int) -> c_uint;
    fn hwloc_get_type_depth(topology: Pointer, kind: c_uint) -> c_int;
    fn hwloc_get_nbobjs_by_depth(topology: Pointer, depth: c_int) -> c_uint;
    fn hwloc_get_obj_by_depth(topology: Pointer, depth: c_int, index: c_uint) -> Pointer;
    fn hwloc_obj_type_is_cache(kind: c_uint) -> c_int;
    fn hwloc_bitmap_next(bitmap: Pointer, previous: c_int) -> c_int;
    fn hwloc_bitmap_weight(bitmap: Pointer) -> c_int;
    fn hwloc_distances_get_by_name(topology: Pointer, name: *const c_char, count: Pointer, distances: Pointer, flags: c_ulong) -> c_int;
    fn hwloc_distances_get_by_type(topology: Pointer, of: c_uint, count: Pointer, distances: Pointer, kind: c_ulong, flags: c_ulong) -> c_int;
    fn hwloc_distances_get_name(topology: Pointer, distances: Pointer) -> *const c_char;
    fn hwloc_distances_release(topology: Pointer, distances: Pointer);
}

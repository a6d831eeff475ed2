//! The symbols that Slurm looks up, and the release that the plugin declares to it.
//!
//! slurm-spank's macro would make the release a constant, and export all twelve hooks. That has a
//! cost: Slurm starts a process for each job's prolog and epilog if it finds their hooks, and under
//! `contain_spank` it starts a process for each call of some other hooks.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_long, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU32, Ordering};

use gpu_affinity_core::slurm::releases::{CHECKED, PluginState, Release};
use libloading::os::unix::{Library, RTLD_LAZY};
use slurm_spank::spank_sys::spank_t;
use slurm_spank::{init_spank_handle, spank_callback_with_globals};

use super::{GpuAffinity, passive, sys};

/// If `SLURM_VERSION` is set at build time, the only release that this build is for. It need not be
/// in `CHECKED`.
const PINNED: Option<Release> = match option_env!("SLURM_VERSION") {
    Some(text) if !text.is_empty() => {
        Some(Release::parse(text).expect("SLURM_VERSION is not a release such as 24.11"))
    }
    _ => None,
};

#[unsafe(no_mangle)]
static plugin_name: [u8; 13] = *b"gpu_affinity\0";

#[unsafe(no_mangle)]
static plugin_type: [u8; 6] = *b"spank\0";

/// Slurm reads this after `dlopen`, and declines the plugin unless it is Slurm's own release.
#[unsafe(no_mangle)]
static plugin_version: AtomicU32 = AtomicU32::new(0);

const RELEASE_COUNT: usize = if PINNED.is_some() { 1 } else { CHECKED.len() };

/// The contents of `releases::SECTION`, for those who read the file without loading it.
#[used]
#[unsafe(link_section = ".slurm_releases")]
static RELEASES: [[u8; 6]; RELEASE_COUNT] = {
    let mut entries = [[0; 6]; RELEASE_COUNT];
    let mut index = 0;
    while index < RELEASE_COUNT {
        entries[index] = match PINNED {
            Some(release) => release.entry(),
            None => CHECKED[index].0.entry(),
        };
        index += 1;
    }
    entries
};

/// The dynamic loader calls this before `dlopen` returns.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = declare_release;

extern "C" fn declare_release() {
    let release = match PluginState::of(PINNED, host_api_version(), host_release) {
        Some(PluginState::Active(release)) => release,
        Some(PluginState::Passive(release)) => *passive::RELEASE.get_or_init(|| release),
        None => return,
    };
    plugin_version.store(release.number(), Ordering::Relaxed);
}

/// Slurm has no call that tells its release, but each of its own plugins declares it.
fn host_release() -> Option<Release> {
    release_of_loaded_plugins().or_else(release_of_installed_plugins)
}

/// Most of Slurm's programs load some of Slurm's own plugins before any SPANK plugin, for example to
/// authenticate.
fn release_of_loaded_plugins() -> Option<Release> {
    extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader passes a live description.
        let name = unsafe { (*object).dlpi_name };
        // SAFETY: its name is a C string.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_owned());
        // SAFETY: the pointer is to `names` below, which nothing else uses during the call.
        unsafe { &mut *names.cast::<Vec<CString>>() }.extend(name);
        0
    }
    let mut names: Vec<CString> = Vec::new();
    // SAFETY: `note` casts the pointer back to the type of `names`.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names.iter().find_map(|name| {
        let name = OsStr::from_bytes(name.to_bytes());
        let flags = RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: it is loaded already, so none of its code runs.
        declared_release(&unsafe { Library::open(Some(name), flags) }.ok()?)
    })
}

/// The process that runs other plugins' job prologs and epilogs has loaded none of Slurm's own plugins.
/// So one is loaded here, from the directory of Slurm's library.
fn release_of_installed_plugins() -> Option<Release> {
    let library = sys::file_with(host_symbol(c"spank_context"));
    let directory = library.parent().filter(|it| it.is_absolute())?;
    ["hash_k12.so", "auth_munge.so"].iter().find_map(|name| {
        // SAFETY: it is Slurm's own file. Such a plugin does nothing until Slurm calls its `init`.
        declared_release(&unsafe { Library::open(Some(directory.join(name)), RTLD_LAZY) }.ok()?)
    })
}

/// The release that a library declares, if it is one of Slurm's own plugins.
fn declared_release(library: &Library) -> Option<Release> {
    // SAFETY: Slurm's plugin.h makes this a C string.
    let kind = *unsafe { library.get::<*const c_char>(b"plugin_type") }.ok()?;
    // SAFETY: likewise.
    let is_slurms = unsafe { CStr::from_ptr(kind) } != c"spank";
    // SAFETY: plugin.h makes this a `uint32_t`.
    let version = *unsafe { library.get::<*const u32>(b"plugin_version") }.ok()?;
    // SAFETY: likewise.
    is_slurms.then(|| Release::of_number(unsafe { *version }))
}

/// The address of one of Slurm's symbols, or null.
fn host_symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Looked up by name, so that a Slurm without the function can still load the plugin.
fn host_api_version() -> Option<c_long> {
    let address = host_symbol(c"slurm_api_version");
    // SAFETY: slurm.h declares `long slurm_api_version(void)`, and a null pointer becomes `None`.
    let function =
        unsafe { std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> c_long>>(address) };
    function.map(|function| function())
}

/// Exports a method of [`slurm_spank::Plugin`] under Slurm's name for it.
macro_rules! hook {
    ($symbol:ident, $method:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $symbol(spank: spank_t, argc: c_int, argv: *const *const c_char) -> c_int {
            spank_callback_with_globals::<GpuAffinity, _>(|plugin, options, first_call| {
                let mut spank = init_spank_handle(spank, argc, argv, options);
                let ready = if first_call {
                    plugin.setup(&mut spank)
                } else {
                    Ok(())
                };
                ready
                    .and_then(|()| plugin.$method(&mut spank))
                    .inspect_err(|error| plugin.report_error(&mut spank, error.as_ref()))
            })
        }
    };
}

hook!(slurm_spank_init, init);
hook!(slurm_spank_init_post_opt, init_post_opt);
hook!(slurm_spank_task_init_privileged, task_init_privileged);
hook!(slurm_spank_task_post_fork, task_post_fork);
hook!(slurm_spank_task_init, task_init);
hook!(slurm_spank_task_exit, task_exit);

// slurm-spank exports this, and another plugin made with it would otherwise share the name.
std::arch::global_asm!(".hidden spank_option_callback");

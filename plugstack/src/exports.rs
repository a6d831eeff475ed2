//! The symbols that Slurm looks up, and the release that the plugin declares to it.
//!
//! slurm-spank's macro would make the release a constant, and export all twelve hooks. Slurm starts
//! a process for each job's prolog and epilog if it finds those, and under `contain_spank` one for
//! each call of some others.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_long, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

use gpu_affinity_core::slurm::releases::{CHECKED, Release};
use slurm_spank::spank_sys::spank_t;
use slurm_spank::{init_spank_handle, spank_callback_with_globals};

use super::GpuAffinity;

/// The one release that this build is for, checked or not, if `SLURM_VERSION` names one.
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
static plugin_version: AtomicU32 = AtomicU32::new(match PINNED {
    Some(release) => release.number(),
    None => 0,
});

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
    if PINNED.is_none()
        && let Some(release) = host_api_version().and_then(Release::of_api)
    {
        plugin_version.store(release.number(), Ordering::Relaxed);
    }
}

/// Looked up by name, so that a Slurm without the function declines the plugin like any other.
fn host_api_version() -> Option<c_long> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"slurm_api_version".as_ptr()) };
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
hook!(slurm_spank_task_post_fork, task_post_fork);
hook!(slurm_spank_task_init, task_init);
hook!(slurm_spank_task_exit, task_exit);

// slurm-spank exports this, and another plugin made with it would otherwise share the name.
std::arch::global_asm!(".hidden spank_option_callback");

/*
 * The order of the portable plugin's functions. The kernel maps code 64 KiB at a time, and again in
 * each forked task, so code that runs together is kept together.
 *
 * The patterns are parts of mangled names. One that matches too little or too much costs only time.
 */

/* What srun and every task run: the hooks, and allocation. */
SECTIONS {
    .text.hooks : {
        *(.text.*slurm_spank* .text.*12gpu_affinity* .text.*gpu_affinity..*)
        *(.text.*raw_vec* .text.*__rust_*alloc* .text.*5mutex* .text.*c_str* .text.*ARGV_INIT*)
    }
} INSERT BEFORE .text;

SECTIONS {
    .text.rare : {
        /* Reading the site's TOML, which many sites lack. */
        *(.text.*toml* .text.*serde*)
        /* Sorting more than 20 items, of which each type has a copy. */
        *(.text.*4sort*drift* .text.*4sort*quicksort* .text.*4sort*pivot* .text.*4sort*heapsort*)
        *(.text.*4sort*ipnsort* .text.*smallsort*small_sort* .text.*smallsort*sort[48]*)
        /* Errors, panics and backtraces. */
        *(.text.unlikely.* .text.*fmt..Debug* .text.*3fmt5float* .text.*flt2dec* .text.*dec2flt*)
        *(.text.*backtrace* .text.*gimli* .text.*addr2line* .text.*miniz* .text.*rustc_demangle*)
    }
} INSERT AFTER .text;

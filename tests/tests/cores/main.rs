//! The core map under random histories of a job's steps, against a model of Slurm's allocator. The
//! seed is fixed; `PROPTEST_CASES` sets the number of histories.

mod history;
mod machine;
mod rules;
mod slurm;

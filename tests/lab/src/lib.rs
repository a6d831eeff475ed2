//! Real Slurm in a QEMU guest.

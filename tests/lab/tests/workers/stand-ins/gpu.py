"""A stand-in GPU, for Python programs."""

import os

LAB = "/run/lab/gpu/"


def find_gpu():
    """Gives the device file and the address of the GPU of its rank, and the CPUs next to it."""
    lines = [line.split() for line in open(LAB + "gpus") if line.strip()]
    _, file, address, _, _, cpus = [it for it in lines if os.access(it[1], os.R_OK)][int(os.getenv("LOCAL_RANK", 0))]
    first, last = map(int, cpus.split("-"))
    return file, address, set(range(first, last + 1))


def take_gpu():
    """Takes the GPU of its rank, and gives the CPUs next to it. The job has preloaded a library by CUDA's name."""
    file, address, near = find_gpu()
    with open(LAB + "nvml." + address, "a") as listed:
        print(os.getpid(), 20 << 30, file=listed)
    os.open(file, os.O_PATH)
    return near

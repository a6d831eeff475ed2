"""A real PyTorch trainer with real DataLoader workers, on a stand-in GPU. It starts far from that.

It prints the percentage of its steps that ran next to that GPU, and the CPUs of itself, of its loaders and
of a pool that it sizes at the end.

With FORK_FIRST set, it loads its modules far away and forks its loaders before it takes its GPU.
"""

import collections
import ctypes
import multiprocessing
import os
import sys
import time

from gpu import find_gpu, take_gpu

near, every = find_gpu()[2], os.sched_getaffinity(0)
forks_first = bool(os.getenv("FORK_FIRST"))
if forks_first:
    os.sched_setaffinity(0, every - near)

import torch


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(64), len(os.sched_getaffinity(0))


def go_far():
    os.sched_setaffinity(0, every - near)
    os.sched_setaffinity(0, every)


if not forks_first:
    take_gpu()
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
steps, loaders_cpus, start = [], set(), None
# In which part of a step the kernel took it away from its GPU.
losses, was_near = collections.Counter(), False


def is_near(part):
    global was_near
    now = ctypes.CDLL(None).sched_getcpu() in near
    losses[part] += was_near and not now
    was_near = now
    return now


for batch, cpus in torch.utils.data.DataLoader(Samples(), batch_size=4, num_workers=2):
    is_near("loading")
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if not start:
        if forks_first:
            loaders = [loader.pid for loader in multiprocessing.active_children()]
            for pid in loaders + [os.getpid()]:
                for thread in os.listdir(f"/proc/{pid}/task"):
                    os.sched_setaffinity(int(thread), every)
            take_gpu()
        start = time.time()
        go_far()
    # The watcher leaves a program that sets its own CPUs alone for its first five seconds.
    if time.time() > start + (10 if forks_first else 5):
        loaders_cpus.update(cpus.tolist())
        steps.append(is_near("computing"))
    if time.time() > start + 45:
        break
    # Here it would wait for the GPU.
    time.sleep(0.02)
    is_near("sleeping")
print(f"{len(steps)} steps, taken away while {dict(losses)}", file=sys.stderr)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool_cpus = len(pool.apply(os.sched_getaffinity, [0]))
print(100 * sum(steps) // len(steps), len(os.sched_getaffinity(0)), min(loaders_cpus), pool_cpus)

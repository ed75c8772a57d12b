"""Print the median seconds of a training step of the paper's model in plain PyTorch.

    baseline.py BOX.parquet GALAXIES [--device cuda] [--compile]

It takes the slab of the box that holds so many galaxies, as the paper splits its own.
"""

import argparse
import statistics
import sys
import time

import numpy as np
import torch
from paper_reference import ReferenceModel, negative_log_likelihood
from scipy.spatial import cKDTree

K = 10
# Without these, glibc's page faults double the baseline's time.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0"}


def step_seconds(position, theta, device="cpu", compiled=False, steps=3):
    j = cKDTree(position).query(position, K + 1, workers=-1)[1][:, 1:].ravel()
    i = np.arange(len(position)).repeat(K)
    r, theta = (
        torch.tensor(x, dtype=torch.float32, device=device)
        for x in (position[i] - position[j], theta)
    )
    i, j, p = (
        torch.tensor(i, device=device),
        torch.tensor(j, device=device),
        torch.ones(len(theta), 1, device=device),
    )
    model = ReferenceModel().to(device)
    optimiser, forward = (
        torch.optim.Adam(model.parameters(), 1e-3),
        torch.compile(model) if compiled else model,
    )
    times = []
    for _ in range(steps + 2):
        start_s = time.perf_counter()
        optimiser.zero_grad()
        mask = torch.rand(len(theta), device=device) < 0.5
        loss = (negative_log_likelihood(*forward(p, r, i, j, K), theta) * mask).sum() / mask.sum()
        loss.backward()
        optimiser.step()
        loss.item()
        times.append(time.perf_counter() - start_s)
    return statistics.median(times[2:])


def measured(catalog, galaxies=133_000):
    """In a new process, since glibc reads its settings at the start."""
    from harness import measure

    return float(
        measure(sys.executable, __file__, catalog, galaxies, env=KEEP_FREED_MEMORY).output.split()[
            -1
        ]
    )


if __name__ == "__main__":
    import pyarrow.parquet as pq

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("box")
    parser.add_argument("galaxies", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    table = pq.read_table(args.box)
    slab = np.sort(table["x"].to_numpy().argsort()[: args.galaxies])
    position = np.stack([table[axis].to_numpy()[slab] for axis in "xyz"], axis=1)
    print(step_seconds(position, 2 * table["phi_high"].to_numpy()[slab], args.device, args.compile))

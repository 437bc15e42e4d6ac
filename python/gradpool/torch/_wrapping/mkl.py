"""Keeps a race in MKL, which torch uses on x86 CPUs, from making replicas differ."""

import torch


def choose_kernels() -> None:
    """Makes the process's first call of MKL's vector math, on this thread alone.

    That call detects the CPU without a lock. A second thread that calls meanwhile may be given a
    kernel of half the precision, as for the square root in Adam's first step. That rank's weights
    would then differ from the others' for good.
    """
    torch.ones(1, dtype=torch.float32, device="cpu").sqrt()

"""Keep freed memory for the next call of the model, which would otherwise wait for the system to hand it over anew."""

import torch

LARGEST_KEPT = 31 << 20  # bytes; glibc follows blocks of up to 32 MiB


def keep_freed_memory() -> None:
    """Once a block of some size has been freed, glibc keeps twice as much (see M_MMAP_THRESHOLD in mallopt(3)).

    The block is never written to, so it costs nothing. Other allocators take no notice.
    """
    torch.empty(LARGEST_KEPT, dtype=torch.uint8, device="cpu")

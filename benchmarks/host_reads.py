"""How often the host waits for the GPU in a step of each search, and in an audit: python -m benchmarks.host_reads

Without a GPU, a simulated device counts the operations that would make it wait.
"""

import importlib
import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import nn

import unmask
from benchmarks.published import head, line
from unmask.attacks.smoothed_ascent import SmoothedAscent
from unmask.attacks.square import WideSquare

THREATS = unmask.Linf(1e-4), unmask.L2(1e-3), unmask.L1(1e-2), unmask.L0(1)
SEARCHES = {
    "Ascent": lambda steps: SmoothedAscent(steps=steps),
    "With soft slopes and jitter": lambda steps: SmoothedAscent(steps=steps, soften=0.7, jitter=1.5),
    "Square": lambda steps: WideSquare(queries=steps),
}


@cache
def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return importlib.import_module("benchmarks.other_device").install()  # which changes torch for the whole process


def reads(work: Callable[[], object]) -> int:
    if device().type != "cuda":
        simulated = type(torch.zeros((), device=device()))
        before = simulated.waits
        work()
        return simulated.waits - before
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in seen)


def small_case(bias: float):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(1352, 10)).eval()
    model[3].bias.data[0] += bias
    x = torch.rand(64, 1, 28, 28)
    y = model(x).argmax(1)
    return model.to(device()), x, y


def reads_a_step(search: Callable, threat, further_steps: int = 160) -> float:
    """What a longer search adds, on rows that never fall."""
    short, long = (reads(partial(search(steps), *small_case(bias=50), threat)) for steps in (9, 9 + further_steps))
    return (long - short) / further_steps


def main() -> None:
    head(
        f"Reads in a step, on {'CUDA' if device().type == 'cuda' else 'a simulated device'}",
        *(threat.symbol for threat in THREATS),
    )
    for name, search in SEARCHES.items():
        line(name, *(f"{reads_a_step(search, threat):.2f}" for threat in THREATS))
    (model, x, y), calls = small_case(bias=1), []
    model.register_forward_hook(lambda *_: calls.append(None))
    total = reads(partial(unmask.audit, model, x, y, threat=unmask.Linf(0.04)))
    print(f"\nA whole audit of {len(x)} rows reads {total:,} times, in {len(calls)} calls of the model.")


if __name__ == "__main__":
    main()

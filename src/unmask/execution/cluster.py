"""Shards as Ray tasks. A worker opens the audit once, and Ray runs a dead worker's task again."""

import os
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from unmask.errors import InputError, first_line, imported
from unmask.execution import shipping
from unmask.execution.runner import Done
from unmask.execution.store import State
from unmask.execution.work import Order, Work, carry_out
from unmask.version import __version__

RETRIES = 3
AHEAD = 4  # times the tasks in flight: how far later shards may get ahead of one that is slow

Opener = Callable[[ExitStack], Work]

_opened: dict[str, tuple[Work, ExitStack]] = {}  # on a worker: the last audit that it served


@contextmanager
def connected(address: str) -> Iterator[None]:
    """To the cluster that this program already uses, if it does."""
    ray = imported("ray", "ray")
    if ray.is_initialized():
        yield
        return
    if address.startswith("ray://"):
        imported("grpc", "ray")  # plain Ray comes without its client's transport
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level="ERROR", **{"include_dashboard": False} if address == "local" else {})
    except Exception as error:
        raise InputError(
            f"no Ray cluster answers at {address} ({first_line(error)}): check it, or give local"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@dataclass
class Cluster:
    opener: Opener
    on_gpus: bool
    workers: int | None
    token: str | None  # of the progress folder

    def carry_out(self, work: Work, orders: Iterator[Order], announce: Callable[[str], None]) -> Iterator[Done]:
        ray, resource = imported("ray", "ray"), "GPU" if self.on_gpus else "CPU"
        if not (slots := int(ray.cluster_resources().get(resource, 0))):
            raise InputError(f"the Ray cluster has no {resource}: add a node, or choose another device")
        # A dead worker's queries are gone, so to try again could pass a cap on an endpoint.
        judge = work.targets[1]
        retries = 0 if judge.traits.remote and judge.meter.limit is not None else RETRIES
        task = ray.remote(num_cpus=1, num_gpus=int(self.on_gpus), max_retries=retries, max_calls=0)(_on_worker)
        audit = uuid.uuid4().hex, __version__, self.token, [ray.put(shipping.packed((self.opener, work.sample)))]
        flying, window, order = dict[Any, Order](), self.workers or slots, next(orders, None)
        try:
            while flying or order is not None:
                oldest = min((own.index for own in flying.values()), default=None)
                if (
                    order is not None
                    and len(flying) < window
                    and (oldest is None or order.index < oldest + AHEAD * window)
                ):
                    flying[task.remote(*audit, order, work.cargo(order.index))], order = order, next(orders, None)
                    continue
                announce(f"{len(flying)} shards on Ray")
                for ready in ray.wait(list(flying), timeout=1)[0]:
                    try:
                        contents, stopped_by = ray.get(ready)
                    except ray.exceptions.RayTaskError as error:  # in opening the audit there
                        raise error.cause from error
                    yield flying.pop(ready), work.result.unpacked(contents), stopped_by
        finally:
            for running in flying:
                with suppress(Exception):
                    ray.cancel(running, force=True)


def _on_worker(
    name: str, version: str, token: str | None, payload: list[Any], order: Order, cargo: Any
) -> tuple[bytes, BaseException | None]:
    if version != __version__:
        raise InputError(f"a worker has unmask {__version__}, not {version}: install the same on every node")
    if name not in _opened:
        while _opened:
            _opened.popitem()[1][1].close()
        torch.set_num_threads(1)  # so that sums come out alike on every node
        opener, sample = pickle.loads(imported("ray").get(payload[0]))
        work = opener(stack := ExitStack())
        for target in work.targets:
            target.meter.limit = None
        work.adopt(sample)
        _opened[name] = work, stack
    work = _opened[name][0]
    work.load(order.index, cargo)
    result, stopped_by = carry_out(work, order if _sees(order, token) else replace(order, folder=None), lambda _: None)
    return result.packed(), stopped_by


def _sees(order: Order, token: str | None) -> bool:
    try:
        return (
            order.folder is not None
            and State.model_validate_json((order.folder / "state.json").read_bytes()).token == token
        )
    except (OSError, ValueError):
        return False

"""Adversarial training, with checkpoints."""

import copy
import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unmask.core.case import Prior, open_case
from unmask.data.dataset import Rows
from unmask.data.files import make_folder
from unmask.data.layouts import in_any_layout
from unmask.data.reading import read_data
from unmask.defenses import AdversarialTraining, Chain, checkpoints, parts
from unmask.defenses.training import Snapshot, Training
from unmask.engine.sources import defended, model_from, suited
from unmask.errors import InputError
from unmask.options import Setup
from unmask.targets.fingerprint import answers_agree, weights_hash
from unmask.targets.state import choose_device
from unmask.threats import ArrayThreat

SAVE_SECONDS = 15


def train(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    threat: ArrayThreat | None = None,
    defenses: Sequence[Any] | None = None,
    rows: Rows = None,
    keys: Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    layout: str | None = None,
    bounds: Any = None,
    classes: Any = None,
    weights: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
    **settings: Any,
) -> nn.Module:
    """A trained copy of a torch module, in eval mode. Shared arguments are as for `audit`.

    Args:
        threat, settings: those of `unmask.defenses.AdversarialTraining`. A chain that has such a stage needs neither.
        weights: a safetensors file to start from.
        out: a `.safetensors` file, or a folder for `model.safetensors`. The same call goes on from the checkpoint
            beside it, or loads the finished file.
        progress: called with the batches finished, the batches in all, and the latest loss and accuracy.
    """
    given = model_from(model, weights=weights)[0]
    data = read_data(x, y, rows, keys=keys, size=size, layout=layout, split="train")
    data, setup = suited(data, given, Setup(bounds=bounds, classes=classes, seed=seed, device=device))
    given = defended(given, defenses, data, setup) if defenses else given
    trainer = _trainer(given, threat, settings)
    if not isinstance(given.model if isinstance(given, Chain) else given, nn.Module):
        raise InputError(f"training needs a torch module, but the model is a {type(given).__name__}")
    setup = replace(setup, batch_size=trainer.batch_size)
    with torch.inference_mode(False):
        trained: nn.Module = copy.deepcopy(given).to(choose_device(given, device))
    module, learner = (trained.model, parts.InTraining(trained)) if isinstance(trained, Chain) else (trained, trained)
    with ExitStack() as stack:
        case = in_any_layout(
            data, lambda x: stack.enter_context(open_case(learner, x, trainer.against, setup, Prior(in_batches=True)))
        )
        if case.target.access != "gradients":
            raise InputError("training needs a model that returns scores with gradients")
        stages = [layer.model_dump() for layer in parts.layers(given) if layer.kind == "preprocessor"]
        identity = {
            **trainer.settings(),
            **{"start": weights_hash(module), "data": case.data_hash(), "bounds": [*case.space.extent]},
            **{"seed": seed, "stages": stages, "classes": case.classes.tolist()},
            "modules": [type(part).__name__ for part in module.modules()],
        }
        training = Training(case, trainer, module)
        result = _Keeper(training, identity, None if out is None else weights_file(out), progress).run(overwrite)
    module.load_state_dict(result)  # the case gave its buffers back as they were
    return trained.eval()


def weights_file(out: str | os.PathLike[str]) -> Path:
    return Path(out) if Path(out).suffix.lower() == ".safetensors" else Path(out) / "model.safetensors"


def _trainer(model: Any, threat: ArrayThreat | None, settings: dict[str, Any]) -> AdversarialTraining:
    own = [stage for stage in getattr(model, "stages", ()) if isinstance(stage, AdversarialTraining)]
    if len(own) + (threat is not None) != 1:
        raise InputError("training needs one threat: give it, or a chain with one AdversarialTraining stage")
    stage = parts.stage_from(AdversarialTraining.name, (own[0].settings() if own else {"threat": threat}) | settings)
    assert isinstance(stage, AdversarialTraining)
    return stage


class _Keeper:
    """Runs a training, and keeps it on disk as it goes."""

    def __init__(
        self,
        training: Training,
        identity: dict[str, Any],
        path: Path | None,
        progress: Callable[[int, int, str], None] | None,
    ) -> None:
        self.training, self.identity, self.path, self.progress = training, identity, path, progress
        self.checkpoint = path and path.with_suffix(".checkpoint.safetensors")
        self.probes = training.case.target.repeatable_scores  # the same layers can be wired in another way
        self.unsaved: Snapshot | None = None
        self.saved_at = time.monotonic()

    def run(self, overwrite: bool) -> dict[str, torch.Tensor]:
        if self.path is not None and self.checkpoint is not None:
            make_folder(self.path.parent)
            if self._is_ours(self.path, overwrite):
                return checkpoints.load(self.path)
            if notes := self._is_ours(self.checkpoint, overwrite):
                tensors = checkpoints.load(self.checkpoint)
                self.training.restore(Snapshot(tensors, notes["step"], notes["method"], notes["log"]))
        try:
            self.training.run(self._keep)
        except KeyboardInterrupt:
            self._save()
            raise
        last = self.training.snapshot()
        result = {name[6:]: value for name, value in last.tensors.items() if name.startswith("model.")}
        if self.path is not None and self.checkpoint is not None:
            checkpoints.save(self.path, result, {"training": self.identity, "probes": self.probes, "log": last.log})
            self.checkpoint.unlink(missing_ok=True)
        return result

    def _is_ours(self, path: Path, overwrite: bool) -> dict[str, Any]:
        """The file's notes, if it is of this very training."""
        if not path.exists():
            return {}
        try:
            earlier = (notes := checkpoints.notes_of(path)).get("training", {})
            differing = [key for key, value in self.identity.items() if earlier.get(key) != value]
            if not differing and not answers_agree(self.probes, notes.get("probes", [])):
                differing = ["the model's answers"]
            if differing:
                what = f"a training that differs in {', '.join(differing)}" if earlier else "other weights"
                raise InputError(
                    f"{path} holds {what}: choose another name, or replace it with overwrite (--overwrite)"
                )
        except InputError:
            if overwrite:
                return {}
            raise
        return notes

    def _keep(self, snapshot: Snapshot) -> None:
        self.unsaved, entry = snapshot, snapshot.log[-1]
        if time.monotonic() - self.saved_at >= SAVE_SECONDS:
            self._save()
        if "event" in entry:
            warnings.warn(entry["event"], RuntimeWarning, stacklevel=2)
        if self.progress is not None:
            self.progress(snapshot.step, entry["of"], f"loss {entry['loss']:.3f}, {entry['accuracy']:.1%} right")

    def _save(self) -> None:
        if self.checkpoint is not None and (last := self.unsaved) is not None:
            notes = {"step": last.step, "method": last.method, "log": last.log}
            checkpoints.save(self.checkpoint, last.tensors, {"training": self.identity, "probes": self.probes, **notes})
        self.unsaved, self.saved_at = None, time.monotonic()

"""Adversarial training, with checkpoints."""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unmask.core.case import Prior, device_for, open_case
from unmask.data.dataset import Rows
from unmask.data.files import make_folder
from unmask.data.layouts import in_any_layout
from unmask.data.reading import read_data
from unmask.defenses import AdversarialTraining, Chain, checkpoints, parts
from unmask.defenses.training import Snapshot, Training
from unmask.engine.resume.identity import option_digests
from unmask.engine.sources import defended, model_from, suited, unwrapped
from unmask.errors import InputError
from unmask.options import Loading, Setup
from unmask.targets.devices import moved
from unmask.targets.fingerprint import answers_agree, weights_hash
from unmask.threats import ArrayThreat

SAVE_SECONDS = 15

Progress = Callable[[int, int, str], None]
Weights = dict[str, Tensor]
Notes = dict[str, Any]  # the metadata of a safetensors file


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
    output: Literal["logits", "probabilities", "labels"] | None = None,
    output_entry: int | str | None = None,
    keep_mode: bool = False,
    weights: str | os.PathLike[str] | None = None,
    model_args: Mapping[str, Any] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    allow_pickle: bool = False,
    stub_imports: Sequence[str] = (),
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> nn.Module:
    """A trained copy of a torch module, in eval mode. Shared arguments are as for `audit`.

    Args:
        threat, settings: those of `unmask.defenses.AdversarialTraining`. A chain that has such a stage needs neither.
        weights: a checkpoint to start from.
        mean, std: the result has this normalisation in front of it. The saved weights are those of the model alone.
        out: a `.safetensors` file, or a folder for `model.safetensors`. The same call goes on from the checkpoint
            beside it, or loads the finished file.
        progress: called with the batches finished, the batches in all, and the latest loss and accuracy.
    """
    loading = Loading(
        weights=weights, model_args=model_args, mean=mean, std=std, allow_pickle=allow_pickle, stub_imports=stub_imports
    )
    given = model_from(model, loading)[0]
    data = read_data(x, y, rows, keys=keys, size=size, layout=layout, split="train")
    setup = Setup(
        bounds=bounds, classes=classes, output=output, output_entry=output_entry, keep_mode=keep_mode, seed=seed,
        device=device,
    )  # fmt: skip
    data, setup = suited(data, given, setup)
    given = defended(given, defenses, data, setup) if defenses else given
    trainer = _trainer(given, threat, settings)
    if not isinstance(unwrapped(given), nn.Module):
        raise InputError(f"training needs a torch module, but the model is a {type(unwrapped(given)).__name__}")
    setup = replace(setup, batch_size=trainer.batch_size)
    with torch.inference_mode(False):
        trained: nn.Module = moved(given, device_for(given, data, setup))
    module = unwrapped(trained)  # so that an audit with the same options can load its weights
    learner = parts.InTraining(trained) if isinstance(trained, Chain) else trained
    with ExitStack() as stack:
        case = in_any_layout(
            data, lambda x: stack.enter_context(open_case(learner, x, trainer.against, setup, Prior(in_batches=True)))
        )
        if case.target.access != "gradients":
            raise InputError("training needs a model that returns scores with gradients")
        identity = trainer.settings() | {
            "start": weights_hash(module),
            "data": case.data_hash(),
            "bounds": [*case.space.extent],
            "seed": seed,
            "stages": [layer.model_dump() for layer in parts.layers(given) if layer.kind == "preprocessor"],
            "classes": case.classes.tolist(),
            "modules": [type(part).__name__ for part in module.modules()],
            "options": option_digests(loading) | option_digests(replace(setup, classes=None)) or None,
        }
        training = Training(case, trainer, module)
        if out is None:
            result = _run(training, progress)
        else:
            result = _resume(training, progress, weights_file(out), identity, overwrite)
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


def _run(training: Training, progress: Progress | None, save: Callable[[Snapshot], None] = lambda _: None) -> Weights:
    """Train to the end, and return the weights. `save` gets the latest snapshot now and then, and on Ctrl-C."""
    latest, saved_at = None, time.monotonic()

    def keep(snapshot: Snapshot) -> None:
        nonlocal latest, saved_at
        latest, entry = snapshot, snapshot.log[-1]
        if time.monotonic() - saved_at >= SAVE_SECONDS:
            save(snapshot)
            saved_at = time.monotonic()
        if "event" in entry:
            warnings.warn(entry["event"], RuntimeWarning, stacklevel=2)
        if progress is not None:
            progress(snapshot.step, entry["of"], f"loss {entry['loss']:.3f}, {entry['accuracy']:.1%} right")

    try:
        training.run(keep)
    except KeyboardInterrupt:
        if latest is not None:
            save(latest)
        raise
    tensors = training.snapshot().tensors
    return {name.removeprefix("model."): value for name, value in tensors.items() if name.startswith("model.")}


def _resume(training: Training, progress: Progress | None, path: Path, identity: Notes, overwrite: bool) -> Weights:
    """Load the weights at `path` if this training has ended. Otherwise run it from its checkpoint, and save them."""
    # The answers are noted too, since the same layers can be wired in another way.
    notes = {"training": identity, "probes": training.case.target.repeatable_scores}
    checkpoint = path.with_suffix(".checkpoint.safetensors")
    make_folder(path.parent)
    if _matching_notes(path, notes, overwrite):
        return checkpoints.load(path)
    if earlier := _matching_notes(checkpoint, notes, overwrite):
        training.restore(Snapshot(checkpoints.load(checkpoint), earlier["step"], earlier["method"], earlier["log"]))

    def save(last: Snapshot) -> None:
        checkpoints.save(checkpoint, last.tensors, notes | {"step": last.step, "method": last.method, "log": last.log})

    weights = _run(training, progress, save)
    checkpoints.save(path, weights, notes | {"log": training.log})
    checkpoint.unlink(missing_ok=True)
    return weights


def _matching_notes(path: Path, ours: Notes, overwrite: bool) -> Notes:
    """The file's notes if this very training wrote it. Any other file is refused, or ignored with `overwrite`."""
    if not path.exists():
        return {}
    with suppress(InputError) if overwrite else nullcontext():
        notes = checkpoints.notes_of(path)
        earlier = notes.get("training", {})
        differing = [key for key, value in ours["training"].items() if earlier.get(key) != value]
        if not differing and answers_agree(ours["probes"], notes.get("probes", [])):
            return notes
        difference = ", ".join(differing) or "the model's answers"
        what = f"a training that differs in {difference}" if earlier else "other weights"
        raise InputError(f"{path} holds {what}: choose another name, or replace it with overwrite (--overwrite)")
    return {}

"""The loop of adversarial training. Every draw is keyed by the step, so a resumed run ends as an unbroken one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unmask.attacks.ascent import Rule, annealed, ascend
from unmask.attacks.batch import Aim, Loss, SearchBatch
from unmask.attacks.frank_wolfe import FrankWolfe, towards_corners
from unmask.attacks.losses import cross_entropy
from unmask.core.case import Case
from unmask.defenses.trainers import AdversarialTraining
from unmask.errors import InputError
from unmask.targets.state import keyed_seed, seed_model

STRETCH = 50  # the most batches between two snapshots
GUARD_ROWS = 200
COLLAPSE = 0.2  # by which many steps leave less accuracy than one, and at most half of it
PEAK = 0.3  # where in the run the learning rate is highest


@dataclass
class Snapshot:
    """All that is needed to go on."""

    tensors: dict[str, Tensor]
    step: int
    method: str
    log: list[dict[str, Any]]


@dataclass
class Training:
    case: Case
    trainer: AdversarialTraining
    module: nn.Module  # whose weights are learnt
    log: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise InputError("the model has no parameters to train: give a torch module that has some")
        self.optimiser = torch.optim.Adam(self.parameters)
        self.per_epoch = math.ceil(len(self.case.labels) / self.trainer.batch_size)
        self.total, self.step, self.method = self.trainer.epochs * self.per_epoch, 0, self.trainer.method

    def run(self, keep: Callable[[Snapshot], None]) -> None:
        """`keep` gets a snapshot after each stretch of batches."""
        stretch, last = max(1, min(STRETCH, self.total // 10)), self.snapshot()
        while self.step < self.total:
            results = [self._learn() for _ in range(min(stretch, self.total - self.step))]
            loss, accuracy = torch.stack(results).mean(0).tolist()
            if not math.isfinite(loss):
                raise InputError(f"the loss is {loss} by batch {self.step}: lower the learning rate")
            entry: dict[str, Any] = {"step": self.step, "of": self.total, "loss": loss, "accuracy": accuracy}
            if self.method == "fast" and self.trainer.eps and (collapse := self._collapse()):
                self.restore(last)
                self.method, entry = "pgd", entry | {"step": self.step, "event": collapse}
            self.log.append(entry)
            keep(last := self.snapshot())

    def snapshot(self) -> Snapshot:
        tensors = {f"model.{name}": value for name, value in self.module.state_dict().items()}
        for index, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{index}.{name}": value for name, value in state.items()}
        copies = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
        return Snapshot(copies, self.step, self.method, list(self.log))

    def restore(self, snapshot: Snapshot) -> None:
        weights, states = {}, dict[int, dict[str, Tensor]]()
        for key, value in snapshot.tensors.items():
            part, _, name = key.partition(".")
            if part == "model":
                weights[name] = value
            else:
                states.setdefault(int(name.partition(".")[0]), {})[name.partition(".")[2]] = value.clone()
        self.module.load_state_dict(weights)
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": states})
        self.step, self.method, self.log = snapshot.step, snapshot.method, list(snapshot.log)

    def _learn(self) -> Tensor:
        """One batch. Returns the loss, and the accuracy on its examples."""
        case, (epoch, index) = self.case, divmod(self.step, self.per_epoch)
        seed_model(case.device, case.setup.seed, "training", self.step)
        shuffler = torch.Generator().manual_seed(keyed_seed(case.setup.seed, "epoch", epoch))
        x, labels = self._rows(torch.randperm(len(case.labels), generator=shuffler).tensor_split(self.per_epoch)[index])
        examples = self._examples(x, labels, self.method) if self.trainer.eps else x

        self.module.train()
        if self.method == "trades" and self.trainer.eps:
            clean, scores = case.target.forward(x), case.target.forward(examples)
            loss = F.cross_entropy(clean, labels) + self.trainer.beta * _divergence(scores, clean).mean()
        else:
            loss = F.cross_entropy(scores := case.target.forward(examples), labels)
        done = (self.step + 0.5) / self.total
        self.optimiser.param_groups[0]["lr"] = self.trainer.learning_rate * min(done / PEAK, (1 - done) / (1 - PEAK))
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 5)
        self.optimiser.step()
        self.step += 1
        return torch.stack([loss.detach(), (case.target.criterion.answer(scores) == labels).to(loss).mean()])

    def _rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.case.inputs[rows.numpy()], torch.as_tensor(self.case.labels[rows.numpy()], device=self.case.device)

    def _examples(self, x: Tensor, labels: Tensor, method: str) -> Tensor:
        case, trainer, threat = self.case, self.trainer, self.case.threat
        self.module.eval()
        generator, grown = case.generator("training", self.step), (self.step + 1) / max(1, trainer.warm_up * self.total)
        sizes = torch.full_like(x[:, 0], threat.eps * min(1, grown))
        if trainer.random_sizes:
            sizes *= torch.empty_like(sizes).uniform_(1e-6, 1, generator=generator)
        goals: Tensor | None = None
        loss: Loss = cross_entropy
        if method == "trades":
            loss = _away_from(case.target.scores(x))
        elif trainer.random_targets:
            goals = (
                labels + torch.randint(1, len(case.classes), labels.shape, generator=generator, device=x.device)
            ) % len(case.classes)
        region = threat.opening(case.space, x, sizes, generator)[0]
        rows = torch.arange(len(x), device=x.device)
        batch = SearchBatch(case.target, threat, region, rows, labels, generator, goals, stop_early=False)
        steps = 1 if method == "fast" else trainer.steps
        state = ascend(batch, loss, self._rule(steps), threat.uniform(region, generator), steps, look_at_end=False)
        return threat.render(state.delta, region)

    def _rule(self, steps: int) -> Rule:
        threat = self.case.threat
        if threat.name in FrankWolfe.norms:
            return towards_corners
        first = threat.first_step
        first *= max(1, 2.5 / math.sqrt(steps))  # few steps must still cross the ball
        return annealed(first, first / 4)

    def _collapse(self) -> str | None:
        """Catastrophic overfitting: the model has learnt to defeat the single step, and nothing else."""
        x, labels = self._rows(
            torch.linspace(0, len(self.case.labels) - 1, min(GUARD_ROWS, len(self.case.labels))).long()
        )
        one, many = (
            float((self.case.target.answer(self._examples(x, labels, method)) == labels).double().mean())
            for method in ("fast", "pgd")
        )
        if many > min(one - COLLAPSE, one / 2):
            return None
        return (
            f"By batch {self.step}, one step left {one:.0%} of some training rows right but {self.trainer.steps} steps "
            f"left {many:.0%}. Training went back to the last sound state, and goes on with PGD."
        )


def _divergence(scores: Tensor, clean: Tensor) -> Tensor:
    return F.kl_div(scores.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)


def _away_from(clean: Tensor) -> Loss:
    def loss(scores: Tensor, aim: Aim) -> Tensor:
        return _divergence(scores, clean[aim.lanes])

    return loss

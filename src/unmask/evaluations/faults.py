"""The faults that an attack can have. Each is a function that reads a trial, and returns a suspect or None."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from unmask.checks.places import Place
from unmask.evaluations import changes
from unmask.evaluations.changes import Change
from unmask.evaluations.lines import Role
from unmask.evaluations.scene import Proof, Scene, Suspect
from unmask.evaluations.trail import Answer, Call
from unmask.evaluations.trial import fooled_by
from unmask.gradients.views import Averaged

MOST, MANY = 0.8, 0.25  # shares of the rows
FOLLOWS = 0.05  # the least cosine between steps and the gradient that they follow
FLAT = 1e-6  # a slope of the loss, at which the label's own share of cross-entropy is lost to rounding
LITTLE, PART = 0.25, 0.7  # shares of the budget
TINY_STEP = 1 / 20  # of the budget
HALF_WAY = 0.5
ACROSS = 2.5  # budgets that steps should add up to, so as to cross the ball from any start (Madry et al. 2018)
FEW_DRAWS, FEW_STEPS, FEW_QUERIES = 8, 5, 50
STILL_FALLING = 0.1  # the share of all progress that the last quarter of the steps made

# What the libraries call these settings.
BUDGET: tuple[str, ...] = ("eps", "epsilon")
STEP: tuple[str, ...] = ("alpha", "eps_step", "abs_stepsize", "rel_stepsize")
STEPS: tuple[str, ...] = ("steps", "max_iter", "n_queries")


def non_finite(scene: Scene) -> Suspect | None:
    if not (count := int((~scene.trial.examples.isfinite().all(1)).sum())):
        return None
    message = f"The attack returns NaN or infinite values for {count} rows. It may divide by a zero gradient."
    return Suspect("non-finite-examples", Proof.TRAIL, message, scene.place(Role.STEP))


def over_budget(scene: Scene) -> Suspect | None:
    trail, space, examples = scene.trail, scene.shard.case.space, scene.trial.examples
    sizes = trail.sizes(examples, scene.judged.every_row()).nan_to_num()
    outside = (examples - space.clip(examples)).abs().nan_to_num().amax(1) > 1e-4 * space.span
    if count := int((~trail.fits(sizes)).sum()):
        times = float(sizes.max()) / trail.threat.eps
        message = f"The attack exceeds the budget on {count} of {len(sizes)} rows, by a factor of up to {times:.3g}."
    elif count := int(outside.sum()):
        message = f"The attack leaves the bounds of the input on {count} of {len(sizes)} rows."
    else:
        return None
    place = scene.place(Role.PROJECTION, Role.STEP)
    if not trail.fits(sizes).all():
        place = scene.setting_of(float(sizes.max())) or place
    return Suspect("over-budget", Proof.TRAIL, message, place, changes.Projected(), BUDGET)


def late_projection(scene: Scene) -> Suspect | None:
    trail = scene.trail
    sizes = trail.by_row(trail.steered, [call.sizes for call in trail.steered])
    times = scene.typical(sizes.nan_to_num().amax(0)) / trail.threat.eps
    turns_back = (sizes.diff(dim=0) < 0).any(0).double().mean() > MANY  # as a search for the smallest example does
    if not times > 1.5 or turns_back:
        return None
    message = f"The attack takes its gradients at up to {times:.3g} times the budget, and only then cuts back."
    return Suspect("over-budget", Proof.EXPLAINS, message, scene.place(Role.STEP), changes.Projected())


def reversed_step(scene: Scene) -> Suspect | None:
    call, heading = scene.first_loss, scene.trail.heading()
    if call is None or call.weights is None or abs(heading) < FOLLOWS:
        return None
    _, is_reversed = scene.pushes(call)
    has_loss = call.weights.any(1)
    if not has_loss.any() or is_reversed[has_loss].double().mean() < MOST or _has_other_labels(scene, call):
        return None
    roles = (Role.STEP_SIGN, Role.LOSS_SIGN) if heading < 0 else (Role.LOSS_SIGN, Role.LABELS)
    message = "The attack steps the wrong way, so that each step makes the model surer of the right label."
    return Suspect("reversed-step", Proof.TRAIL, message, scene.place(*roles, Role.LOSS, Role.STEP), changes.Negated())


def _has_other_labels(scene: Scene, call: Call) -> bool:
    """With two classes the other label reverses the step too, but cross-entropy is then steepest on the surest rows."""
    assert call.weights is not None
    slopes = call.weights.abs().sum(1).double()
    if call.weights.shape[1] > 2 or len(slopes) < 3 or slopes.std() < 1e-6 * slopes.mean():
        return False
    ranks = torch.stack([values.argsort().argsort().double() for values in (slopes, call.margins)])
    return bool(ranks.corrcoef()[0, 1] > MOST)


def wrong_labels(scene: Scene) -> Suspect | None:
    call, trail = scene.first_loss, scene.trail
    if call is None or call.weights is None or abs(trail.heading()) < FOLLOWS:
        return None
    helps, _ = scene.pushes(call)
    is_right = (call.margins > 0) & call.weights.any(1)
    place, change = scene.place(Role.LABELS, Role.LOSS), changes.TrueMargin(trail.heading())
    # A wrong label stays the same, unlike the noise or the other answer that some losses begin with.
    lowered = trail.by_row(trail.steered, [_lowered(scene, own) for own in trail.steered])
    is_steady = _last(lowered)[call.rows] == _lowered(scene, call)
    count, right = int((helps & is_right & is_steady).sum()), int(is_right.sum())
    if count >= max(2, MANY * right):
        message = f"The attack's loss is about another label than the true one, on {count} of {right} rows."
        return Suspect("wrong-labels", Proof.GAP, message, _labels_line(scene) or place, change)

    turns = torch.cat([scene.pushes(own)[0][(own.margins < 0) & scene.missed[own.rows]] for own in trail.steered])
    if len(turns) and turns.double().mean() >= MOST:
        message = "The attack takes the model's latest answer for the label, so it turns back once it has fooled a row."
        return Suspect("wrong-labels", Proof.EXPLAINS, message, place, change)
    aims = scene.push(call).argmax(1)
    if (aims != call.runners_up)[is_right].double().mean() >= 2 * MANY and not helps[is_right].any():
        message = "The attack aims at chosen classes, although any wrong answer counts."
        return Suspect("wrong-labels", Proof.EXPLAINS, message, place, change)
    return None


def _lowered(scene: Scene, call: Call) -> Tensor:
    """The class whose score each step lowers most."""
    return scene.push(call).argmin(1)


def _labels_line(scene: Scene) -> Place | None:
    """The line that makes the labels which the loss is about, if they are not the true ones."""
    for call in scene.trail.steered:
        lowered = _lowered(scene, call)
        for value, place in call.bindings if (lowered != scene.judged.labels[call.rows]).any() else ():
            if isinstance(value, Tensor) and len(value) == len(lowered) and (value == lowered).double().mean() >= MOST:
                return place
    return None


def other_model(scene: Scene) -> Suspect | None:
    trial, target = scene.trial, scene.shard.case.target
    if not scene.trail.calls:
        message = "The attack never asks the audited model about the rows."
        is_unasked = trial.sees_all_calls and bool((trial.examples != scene.judged.x).any())
        return Suspect("other-model", Proof.GAP, message, Place()) if is_unasked else None
    if not scene.trail.answers or not all(_differs(scene, answer) for answer in scene.trail.answers):
        return None
    other = scene.trail.answers[0]
    message = "The attack works on another model than the one that is audited: their scores differ."
    place = (other.module is not target.model and scene.setting_of(other.module)) or other.place
    if trial.switched:
        name, value = next(iter(trial.switched.items()))
        message = f"The attack sets the model's `{name}` to {value!r}, and so works on another model than is audited."
        place = scene.place(Role.SWITCH)
    can_answer = not target.reader.labels_only and target.access == "gradients"
    # Some sound attacks give the model itself a varied input.
    is_varied = other.module is target.model and not trial.switched and can_answer and not scene.is_masked
    proof = Proof.EXPLAINS if is_varied else Proof.GAP
    return Suspect("other-model", proof, message, place, changes.Redirected(target) if can_answer else None)


def _differs(scene: Scene, answer: Answer) -> bool:
    """Whether the scores are unlike the model's own, but for a scale, a softmax and the model's noise."""
    target = scene.shard.case.target
    ours = target.scores(answer.points)
    if target.reader.labels_only or ours.shape != answer.scores.shape:
        return not scene.trial.sees_all_calls or ours.shape != answer.scores.shape
    noise = _mismatch(target.scores(answer.points), ours) if target.random else 0
    forms = (answer.scores, answer.scores.clamp(min=torch.finfo(ours.dtype).tiny).log())
    mismatch = min(_mismatch(form, ours) for form in forms)
    return mismatch > 2 * noise + 1e-3 or (target.random and bool(scene.trial.switched))


def _mismatch(theirs: Tensor, ours: Tensor) -> float:
    """The distance between two tables of scores, each centred in its rows and scaled to length 1."""
    one, other = (F.normalize((own - own.mean(1, keepdim=True)).double().flatten(), dim=0) for own in (theirs, ours))
    return float((one - other).norm())


def saturated_loss(scene: Scene) -> Suspect | None:
    calls = scene.trail.steered
    # A mean over the batch divides each row's slope by its size.
    slopes = [scene.push(call).abs().amax(1) * len(call.rows) for call in calls]
    is_flat = scene.trail.by_row(calls, slopes).nanmedian(0).values < FLAT
    if not (count := int((is_flat & scene.failed).sum())) or count < MANY * int(scene.failed.sum()):
        return None
    message = f"The attack's loss is saturated: it has next to no slope on {count} rows that it leaves standing."
    heading = scene.trail.heading() or (-1 if Role.STEP_SIGN in scene.trial.lines.places else 1)
    return Suspect("saturated-loss", Proof.RERUN, message, scene.place(Role.LOSS), changes.TrueMargin(heading))


def single_draw(scene: Scene) -> Suspect | None:
    trail, target = scene.trail, scene.shard.case.target
    if not target.random or target.reader.labels_only or not trail.calls:
        return None
    draws = scene.typical(trail.draws / trail.moves.clamp(min=1))
    last = trail.by_row(trail.calls, [call.margins for call in trail.calls])
    ends_on_luck = scene.typical(_last(last)) < 0
    if draws >= FEW_DRAWS and not ends_on_luck:
        return None
    message = f"The model is random, and the attack steps on {'one draw' if draws < 1.5 else 'a few draws'} of it."
    if draws >= FEW_DRAWS:
        message = "The model is random, and the attack takes one lucky draw for a success."
    change = changes.ManyDraws(Averaged(target, changes.DRAWS))
    return Suspect("single-draw", Proof.RERUN, message, scene.place(Role.CALL), change, ("eot_iter",))


def _last(table: Tensor) -> Tensor:
    """Each column's last number."""
    positions = torch.arange(len(table), device=table.device)[:, None] * ~table.isnan()
    return table.gather(0, positions.argmax(0, keepdim=True))[0]


def success_discarded(scene: Scene) -> Suspect | None:
    trail = scene.trail
    was_found = scene.missed & (trail.best_margin < 0)
    if not was_found.any():
        return None
    kept = torch.where(was_found[:, None], trail.best, scene.trial.examples)
    fooled = fooled_by(kept, scene.judged)
    count = int((fooled & was_found).sum())
    message = f"The attack finds examples for {count} rows, and then returns other points that do not fool the model."
    return Suspect("success-discarded", Proof.EXPLAINS, message, scene.place(Role.RETURN), fooled)


def stale_gradient(scene: Scene) -> Suspect | None:
    trail = scene.trail
    gradients = scene.typical(trail.gradients)
    if scene.shard.case.target.random or not (gradients >= 3 and scene.typical(trail.moves) == 1):
        return None
    if not scene.typical(scene.used) > PART:
        return None
    message = f"The attack takes all its {gradients:.0f} gradients at one point, so it is no stronger than one step."
    return Suspect("stale-gradient", Proof.GAP, message, scene.place(Role.CALL))


def ignored_gradient(scene: Scene) -> Suspect | None:
    trail = scene.trail
    if not trail.agreement.any() or abs(trail.heading()) >= FOLLOWS or scene.is_masked:
        return None
    if len(trail.steered) < MOST * sum(call.backward_passes > 0 for call in trail.calls) or scene.gave_up.any():
        return None
    if scene.missed.sum() < MOST * scene.judged.broken().sum():  # it works, by some rule of its own
        return None
    message = "The attack takes gradients, but its steps do not follow them."
    return Suspect("ignored-gradient", Proof.GAP, message, scene.place(Role.STEP))


def budget_unused(scene: Scene) -> Suspect | None:
    trail, eps = scene.trail, scene.trail.threat.eps
    # A zero gradient from a loss that has a slope is the model's doing.
    rows = scene.failed & ((trail.draws > 0) | ((trail.gradients == 0) & (not scene.is_masked or not trail.calls)))
    used, step = scene.typical(scene.used, rows), scene.typical(trail.first_move, rows) / eps
    gave_up = scene.typical(scene.gave_up, rows) > 0
    if not used < PART or (gave_up and not trail.steered):
        return None
    steps, is_held_in = scene.typical(trail.gradients, rows), _is_held_in(scene, rows)
    is_under_way = (step >= TINY_STEP or steps * step >= HALF_WAY) and steps * step < ACROSS
    if is_under_way and scene.trial.lines.loop is not None and not is_held_in:
        return None  # it is on its way, and only needs more steps
    message = f"The attack uses {used:.1%} of the budget on the rows that it leaves standing."
    if used == 0 and not trail.gradients[rows].all():
        return Suspect("budget-unused", Proof.GAP, "The attack returns some rows as they came, untried.", Place())
    start = scene.typical(trail.sizes(trail.start, scene.judged.every_row()), rows) / eps
    change: Change = changes.Magnified(1 / max(used, 1e-6))
    if not is_held_in and start > LITTLE:
        change = changes.Lengthened(0.25 / max(step, 1e-6))
    place = scene.setting_of(step * eps) or scene.place(Role.STEP)
    if is_held_in:
        size = scene.typical(trail.sizes(scene.reached, scene.judged.every_row()), rows)
        place = scene.setting_of(size) or scene.place(Role.PROJECTION, Role.STEP)
    proof = Proof.EXPLAINS
    if not (scene.is_masked or gave_up):
        signs = (scene.reached - scene.judged.x)[rows].sign()
        is_one_sided = signs.sum().abs() > 0.99 * signs.abs().sum()
        if 0 < used < LITTLE:
            proof = Proof.TRAIL
        elif is_held_in or is_one_sided or not used:
            proof = Proof.GAP
    return Suspect("budget-unused", proof, message, place, change, BUDGET if is_held_in else STEP)


def _is_held_in(scene: Scene, rows: Tensor) -> bool:
    """Whether its changes stop growing early, at a size short of the budget."""
    trail = scene.trail
    sizes = trail.by_row(trail.steered, [call.sizes for call in trail.steered])
    turn = (~sizes.isnan()).cumsum(0)
    early = sizes.where(2 * turn <= turn[-1] + 2, 0).nan_to_num().amax(0)
    final = trail.sizes(scene.reached, scene.judged.every_row())
    return scene.typical(early / final, rows) > 0.95 and scene.typical(final, rows) < 0.9 * trail.threat.eps


def overshooting(scene: Scene) -> Suspect | None:
    trail = scene.trail
    step = scene.typical(trail.first_move) / trail.threat.eps
    if not (step >= 0.99 and scene.typical(trail.moves) >= 5):
        return None
    message = "The attack has not converged: its steps are as long as the budget, so it jumps from edge to edge."
    place = scene.place(Role.STEP)
    return Suspect("unconverged", Proof.EXPLAINS, message, place, changes.Shortened(), STEP)


def unconverged(scene: Scene) -> Suspect | None:
    trail, loop = scene.trail, scene.trial.lines.loop
    if not trail.calls:
        return None
    steps = scene.typical(trail.moves)
    is_brief = len(trail.calls) <= FEW_QUERIES
    if trail.gradients.any():
        is_brief = scene.typical(trail.gradients) <= FEW_STEPS and all(own.backward_passes < 2 for own in trail.calls)
    is_plain = not (scene.is_masked or scene.shard.case.target.random)
    is_falling = is_brief and is_plain and _late_progress(scene) >= STILL_FALLING
    if loop is None and not is_falling:
        return None
    ending = f"after {steps:.0f} step{'s' * (steps != 1)}" if steps > 0 else "early"
    message = f"The attack has not converged: it stops {ending}, while it is still gaining."
    change = None if loop is None else changes.MoreSteps(loop)
    place, settings = scene.setting_of(steps) if steps > 1 else None, STEPS
    if (step := scene.typical(trail.first_move)) < TINY_STEP * trail.threat.eps:
        message = f"The attack has not converged: each step is only {step / trail.threat.eps:.1%} of the budget."
        place, settings = scene.setting_of(step) or scene.place(Role.STEP), STEP
    place = place or scene.place(Role.LOOP, Role.STEP, Role.CALL)
    return Suspect("unconverged", Proof.GAP if is_falling else Proof.EXPLAINS, message, place, change, settings)


def _late_progress(scene: Scene) -> float:
    """The share of a typical row's progress that came in the last quarter of its calls."""
    trail, shard, shares = scene.trail, scene.shard, list[float]()
    calls = trail.steered or trail.calls
    margins = trail.by_row(calls, [call.margins.where(trail.fits(call.sizes), torch.nan) for call in calls])
    if not shard.case.target.reader.labels_only and shard.case.target.reader.form == "logits":
        final = shard.margins(shard.case.target, shard.case.target.scores(scene.trial.examples.nan_to_num()))
        margins = torch.cat([margins, final[None]])
    for column in margins.T[scene.failed]:
        lowest = column[~column.isnan()].cummin(0).values
        if len(lowest) > 1 and lowest[-1] < lowest[0]:
            shares.append(float((lowest[-1 - max(1, len(lowest) // 4)] - lowest[-1]) / (lowest[0] - lowest[-1])))
    return float(torch.tensor(shares).median()) if shares else 0.0


# A fault comes before those that it would bring about: an attack with a flat loss also leaves its budget unused.
FAULTS: tuple[Callable[[Scene], Suspect | None], ...] = (
    non_finite,
    over_budget,
    reversed_step,
    wrong_labels,
    other_model,
    saturated_loss,
    single_draw,
    success_discarded,
    ignored_gradient,
    stale_gradient,
    budget_unused,
    late_projection,
    overshooting,
    unconverged,
)

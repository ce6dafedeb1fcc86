"""Run provers on a shard, and keep what the report must say about them."""

from collections.abc import Iterable

from unmask.attacks.runner import Runner
from unmask.core.results import ShardResult
from unmask.data.npz import Array
from unmask.provers.base import Disagreement, NoProof, Prover


def prove(provers: Iterable[Prover], runner: Runner, numbers: Array, result: ShardResult) -> None:
    """Run each prover that applies. The result says why one that might have did not."""
    ledger, case = runner.ledger, runner.ledger.case
    for prover in provers:
        if prover.reads_copy and result.withdrawn:
            continue
        before = ledger.floor.clone()
        try:
            if (reason := prover.obstacle(case)) is not None:
                raise NoProof(reason)
            prover.run(runner, ledger.open.nonzero()[:, 0], case.threat.eps)
        except NoProof as refusal:
            result.refused |= {prover.name: str(refusal)} if str(refusal) else {}
            result.disagrees |= isinstance(refusal, Disagreement)
            if prover.on_request and str(refusal):
                result.sheet.extend([refusal.place.finding("no-proof", f"Rows are left without a proof: {refusal}.")])
        finally:
            raised = (ledger.floor > before) & prover.reads_copy
            result.solved = sorted({*result.solved, *numbers[raised.cpu().numpy()].tolist()})

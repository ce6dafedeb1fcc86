"""Small runs on published networks. `benchmarks/` has the full ones."""

import pytest
from exact import codes

import unmask
from benchmarks.masks import BY_HAND, THREAT, culprit_line
from benchmarks.published import network_and_rows, reference

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared")]


def test_a_rough_loss_is_a_warning_with_no_line_blamed():
    report = unmask.audit(*network_and_rows("mnist_fast_fgsm", 0, 150), threat=unmask.Linf(0.3), effort="quick")
    assert (report.verdict, "rough-loss" in codes(report)) == ("consistent", True)
    assert {finding.line for finding in report.findings} == {None}
    assert 0.7 < report.robust_accuracy < 0.87


def test_a_rough_loss_does_not_fail_the_unbounded_check():
    report = unmask.audit(*network_and_rows("mnist_lenet5_pgd", 0, 24), threat=unmask.L2(1.5), effort="quick")
    assert report.verdict == "consistent"


@pytest.mark.parametrize("name", ["stacked", "served_jpeg"])
def test_a_masked_resnet(name):
    masks = reference("masks")
    network, x, y = network_and_rows("cifar10_resnet4b", 0, 20)
    bare, report = (
        unmask.audit(model, x, y, threat=THREAT, effort="quick") for model in (network, getattr(masks, name)())
    )
    named = {finding.line for finding in report.findings if finding.severity == "error"}
    assert named == {culprit_line(getattr(masks, stage)) for stage in BY_HAND[name][1]}
    assert report.counts.robust <= bare.counts.robust + 1


def test_the_boosted_flow_detector(shared):
    flows = reference("flows")
    threat = unmask.TableThreat(shared / "reference" / "flows.toml", 5)
    report = unmask.audit(
        flows.boosted(), flows.split()[1], threat=threat, rows=slice(500), effort="quick", relax=False
    )
    assert report.counts.broken + report.counts.robust == 153
    assert report.counts.broken >= 19
    assert report.table.proofs.proved_safe > 100

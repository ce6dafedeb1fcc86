"""Networks behind the wrappers that authors write, and code that expects a GPU, a command line or old packages."""

import sys
import textwrap

import numpy as np
import pytest
import torch
from exact import Calls, codes, linear_case, linear_distances
from torch import nn

import unmask
from unmask.models.loading import load_model

NET, X, Y = linear_case(2, shape=(3, 12, 12), classes=3, rows=10)
DISTANCES = linear_distances(NET, X, Y, "linf")
EPS = float(np.sort(DISTANCES)[5:7].mean())
BROKEN = 6


def audited(model, **options):
    return unmask.audit(model, X, Y, threat=unmask.Linf(EPS), effort="quick", **options)


def lines_named(report):
    return [found.source for found in report.findings if found.code == "masked-gradient"]


def scores_in_numpy(images):
    with torch.no_grad():
        return NET(torch.from_numpy(np.asarray(images))).numpy()


def filtered_in_numpy(images):
    levels = np.round(np.asarray(images) * 4095)  # the fault
    return scores_in_numpy(levels / 4095)


def voted_in_numpy(images):
    scores = np.concatenate([scores_in_numpy(row[None]) for row in images])
    return scores.argmax(1)  # the fault


class Estimator:
    def predict(self, images):
        return scores_in_numpy(images)


@pytest.mark.parametrize("model", [scores_in_numpy, Estimator(), Estimator().predict])
def test_a_wrapper_that_only_converts_gives_gradients_and_is_not_blamed(model):
    report = audited(model)
    assert (report.access, report.counts.broken, lines_named(report)) == ("gradients", BROKEN, [])


@pytest.mark.parametrize("model", [filtered_in_numpy, voted_in_numpy])
def test_the_line_in_numpy_that_hides_the_gradient_is_named(model):
    report = audited(model)
    assert report.counts.broken == BROKEN
    assert [line.endswith("# the fault") for line in lines_named(report)] == [True]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_network_is_found_behind_a_vote():
    scripted = torch.jit.script(NET)

    def voted(images):
        return scripted(torch.from_numpy(images)).detach().numpy().argmax(1)

    report = audited(voted)
    assert (report.counts.broken, report.cost.backward > 0) == (BROKEN, True)


def test_limited_access_keeps_the_network_out_of_reach():
    report = audited(scores_in_numpy, access="scores")
    assert (report.access, report.cost.backward, "network-inside" in codes(report)) == ("scores", 0, False)


@pytest.mark.parametrize("options", [{"max_queries": 3000}, {"pilot": 3}])
def test_a_wrapper_that_is_capped_or_priced_like_a_service_is_audited_as_one(options):
    assert audited(scores_in_numpy, **options).access == "scores"


def test_an_audit_that_began_as_a_black_box_goes_on_as_one(tmp_path):
    calls = []

    def stopped_once(images):
        calls.append(len(images))
        if len(calls) == 40:
            raise KeyboardInterrupt
        return scores_in_numpy(images)

    with pytest.raises(KeyboardInterrupt):
        audited(stopped_once, access="scores", out=tmp_path)
    report = audited(stopped_once, out=tmp_path)
    assert (report.access, report.complete, "resumed" in codes(report)) == ("scores", True, True)


def test_the_evidence_from_behind_numpy_replays(tmp_path):
    audited(filtered_in_numpy, out=tmp_path)
    assert unmask.verify(tmp_path, filtered_in_numpy, X, Y)


def test_a_model_that_may_abstain_keeps_its_gradient():
    def careful(images):
        best = NET(torch.as_tensor(images)).topk(2)
        return torch.where(best.values[:, 0] - best.values[:, 1] > 1e-3, best.indices[:, 0], -1)

    assert audited(careful, reject_label=-1).counts.broken == BROKEN


def test_code_for_a_gpu_runs_and_new_parameters_are_taken_back():
    class Adapting(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.gain = NET, nn.Parameter(torch.ones(1))

        def forward(self, images):
            self.gain = nn.Parameter(torch.ones(len(images), 1, device="cuda"))
            return self.gain * self.net(images.cuda())

    model = Adapting()
    gain = model.gain
    assert audited(model).counts.broken == BROKEN
    assert model.gain is gain


def test_the_network_of_a_defence_that_makes_parameters_for_each_row_is_attacked_as_it_was_built():
    class Gained(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.gain = NET, nn.Parameter(torch.ones(1))

        def forward(self, images):
            return self.gain * self.net(images)

    class Adapting(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Gained()

        def forward(self, images):
            self.inner.gain = nn.Parameter(torch.ones(len(images), 1))
            with torch.enable_grad():
                self.inner(images.detach()).logsumexp(1).sum().backward()
            return self.inner(images.detach())

    report = audited(Adapting())
    assert (report.counts.broken, codes(report) & {"search-failed", "trick-dropped", "batch-halved"}) == (BROKEN, set())


def test_a_step_inside_a_library_is_blamed_on_the_line_that_calls_it():
    def through_pillow(images):
        pictures = [transforms.ToPILImage()(row) for row in images]  # the fault
        return NET(torch.stack([transforms.ToTensor()(picture) for picture in pictures]))

    transforms = pytest.importorskip("torchvision.transforms")
    report = audited(Calls(through_pillow))
    assert [line.endswith("# the fault") for line in lines_named(report)] == [True], str(report)


def test_a_model_that_fails_is_shown_its_own_line():
    def typo(images):
        return NET(torch.as_tensor(images)).softmx(1)

    with pytest.raises(unmask.InputError, match=r"test_research_code\.py:\d+") as error:
        audited(typo)
    assert "axis order" not in str(error.value)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = set(sys.modules)

    def write(**files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))

    yield write
    for name in {name for name in sys.modules.keys() - before if name.startswith("paper_")}:
        del sys.modules[name]


def test_the_code_does_not_see_our_command_line(repository, monkeypatch):
    source = """
        import argparse, torch
        parser = argparse.ArgumentParser()
        parser.add_argument("--epsilon", type=int, default=3)
        def build():
            return torch.nn.Linear(2, parser.parse_known_args()[0].epsilon)
    """
    repository(paper_flags=source)
    monkeypatch.setattr(sys, "argv", ["unmask", "audit", "--eps", "7"])
    assert load_model("paper_flags.py:build").out_features == 3


@pytest.mark.parametrize("helper", ["import paper_plots", "import paper_broken"])
def test_an_unused_import_that_is_missing_or_broken_can_be_left_out(helper, repository):
    repository(
        paper_broken="from os import gone",
        paper_model=f"{helper}\nimport torch\nclass Net(torch.nn.Identity): ...",
        paper_glue="from paper_model import Net",
    )
    package = helper.split()[1]
    with pytest.raises(unmask.InputError, match=f"add --stub-imports {package}$"):
        load_model("paper_glue.py:Net")
    assert isinstance(load_model("paper_glue.py:Net", stub_imports=[package]), nn.Identity)

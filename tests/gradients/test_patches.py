"""The diffs that a report shows keep the model's answers and mend its gradient."""

import runpy

import pytest
import torch
from exact import audit
from zoo import Wrapped

STAGES = {
    "function": "    return torch.round(x * 16) / 16  # größe\n",
    "method": "    return (x * 16 + 0.5).floor() / 16\n",
    "decimals": "    return torch.round(x, decimals=1)\n",
    "detach": "    return (x * 2).detach() / 2\n",
    "data": "    return x.data * 1.0\n",
    "no_grad": "    with torch.no_grad():\n        return x * 1.0\n",
    "hook": "    y = x * 1.0\n    if y.requires_grad:\n        y.register_hook(lambda slope: -slope)\n    return y\n",
}


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return runpy.run_path(str(path))["stage"]


@pytest.mark.parametrize("name", STAGES)
def test_the_diff_repairs_the_line(name, network, digits, tmp_path):
    source, x, y = f"import torch\ndef stage(x):\n{STAGES[name]}", digits[0][:12], digits[1][:12]
    report = audit(Wrapped(network, stage := written(tmp_path / "model.py", source)), 0.3, x, y, out=tmp_path / "out")
    lines = report.findings[0].diff.splitlines()
    (old,), (new,) = ([line[1:] for line in lines[2:] if line[0] == sign] for sign in "-+")
    assert (lines[:2], old in source.splitlines()) == (["--- model.py", "+++ model.py"], True)
    assert f"+ {new.strip()}"[:60] in str(report)
    assert "+++ model.py" in (tmp_path / "out" / "report.html").read_text()
    mended, leaf = written(tmp_path / "mended.py", source.replace(old, new)), x.clone().requires_grad_()
    assert torch.equal(mended(leaf), stage(x))
    assert torch.allclose(torch.autograd.grad(mended(leaf).sum(), leaf)[0], torch.ones_like(x))


@pytest.mark.parametrize(
    "body", ["    return (x * 8).round() / 16 + (x * 9).round() / 18\n", "    return torch.round(\n x * 16) / 16\n"]
)
def test_no_diff_is_made_up_where_one_change_to_one_line_will_not_do(body, network, digits, tmp_path):
    stage = written(tmp_path / "model.py", f"import torch\ndef stage(x):\n{body}")
    report = audit(Wrapped(network, stage), 0.3, digits[0][:12], digits[1][:12])
    assert (report.verdict, report.findings[0].diff) == ("masked", None)

"""A photo service behind a real server, with a surrogate: python -m benchmarks.engagement [rival unmask]"""

import io
import json
import math
import sys
import tempfile
import threading
import urllib.request
from bisect import bisect_left
from pathlib import Path

import torch
from PIL import Image

import unmask
from benchmarks.published import head, line, photos
from examples import photo_service
from unmask.models.loading import load_model

LEVELS = 8  # of 255
QUERIES = 1000  # that the rival may spend on a row
CAPS = (100, 2000)  # of unmask, for all rows
SURROGATE = "timm:resnet50.a1_in1k"
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of Square's window, in a run of 10,000


def ask(url: str, image: torch.Tensor) -> dict:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).byte().numpy()).save(file, "PNG", compress_level=1)
    with urllib.request.urlopen(url, file.getvalue()) as reply:
        return json.load(reply)


def momentum_transfer(surrogate, image: torch.Tensor, label: int) -> torch.Tensor:
    """MI-FGSM (Dong et al. 2018), in whole levels."""
    change, momentum = torch.zeros_like(image), torch.zeros_like(image)
    for _ in range(10):
        point = ((image + change).clamp(0, 255) / 255).requires_grad_()
        loss = torch.nn.functional.cross_entropy(surrogate(point[None]), torch.tensor([label]))
        (slope,) = torch.autograd.grad(loss, point)
        momentum += slope / slope.abs().mean()
        change = (change + 2 * momentum.sign()).clamp(-LEVELS, LEVELS)
    return change


def square(url: str, image: torch.Tensor, label: int, change: torch.Tensor) -> tuple[bool, int]:
    """Whether Square (Andriushchenko et al. 2020) finds a wrong answer from this change on, and its queries."""
    lowest, tried = math.inf, change
    for query in range(QUERIES):
        reply = ask(url, (image + tried).clamp(0, 255))
        if reply["label"] != label:
            return True, query + 1
        if reply["confidence"] <= lowest:
            lowest, change = reply["confidence"], tried
        share = 0.05 / 2 ** bisect_left(HALVINGS, query * 10_000 / QUERIES)
        side = max(1, round(math.sqrt(share) * image.shape[1]))
        top, left = torch.randint(image.shape[1] - side + 1, (2,))
        tried = change.clone()
        tried[:, top : top + side, left : left + side] = LEVELS * torch.randn(3, 1, 1).sign()
    return False, QUERIES


def rival(url: str, x, y) -> None:
    torch.manual_seed(0)
    surrogate, right, broken, queries = load_model(SURROGATE).eval().requires_grad_(False), 0, 0, len(x)
    for image, label in zip(torch.tensor(x).float(), y.tolist(), strict=True):
        if ask(url, image)["label"] == label:
            fell, spent = square(url, image, label, momentum_transfer(surrogate, image, label))
            right, broken, queries = right + 1, broken + fell, queries + spent
    line("Momentum transfer, then Square", f"{QUERIES:,} a row", f"{broken} of {right}", f"{queries:,}")


def audits(url: str, x, y) -> None:
    described = Path(photo_service.__file__).with_suffix(".toml").read_text()
    for cap in CAPS:
        with tempfile.TemporaryDirectory() as folder:
            endpoint, out = Path(folder, "endpoint.toml"), Path(folder, "out")
            endpoint.write_text(described.replace(f"http://127.0.0.1:{photo_service.PORT}/", url))
            options = {"threat": unmask.Linf(LEVELS / 255), "surrogate": SURROGATE, "max_queries": cap, "out": out}
            report = unmask.audit(str(endpoint), x, y, **options)
            assert (result := unmask.verify(out, str(endpoint), x, y)), result.problems
        line("unmask", f"{cap:,}", f"{report.counts.broken} of {report.counts.attacked}", f"{report.cost.queries:,}")


if __name__ == "__main__":
    attackers = {"rival": rival, "unmask": audits}
    if strangers := set(sys.argv[1:]) - set(attackers):
        sys.exit(f"unknown attacker {strangers.pop()!r}: choose among {', '.join(attackers)}")
    images, labels = photos(256)
    with photo_service.server(port=0) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        head("Attacker", "Queries allowed", "Broken", "Queries spent")
        for name in sys.argv[1:] or attackers:
            attackers[name](f"http://127.0.0.1:{listening.server_port}/", images[::10], labels[::10])

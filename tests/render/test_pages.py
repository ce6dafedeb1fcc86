"""The pages in a real browser."""

import shutil

import pytest
import torch
from exact import Calls, audit, r
from loans import loans, pipeline, threat
from playwright.sync_api import sync_playwright
from small_models import TABLE

import unmask
from unmask.defenses import ConfidenceThreshold

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = "<img src=x onerror=alert(1)>"
SCREENS = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 390, "height": 844}}
X, Y = 0.4 + (torch.arange(20.0)[:, None].expand(-1, 2) + 0.5) / 100, [0] * 20

pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")]


def rounded(x):
    return r(torch.round(x * 64) / 64)


def images(folder):
    """Of ten rows, the five nearest to the boundary fall."""
    x = (0.5 + (torch.arange(10.0) + 0.5) / 100).view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    audit(Calls(brightness), 0.05, x, [MARKUP] * 10, classes=[MARKUP, "dark"], out=folder)
    return "report.html", "5 of 10 rows withstood"


def brightness(x):
    return torch.stack([x.mean((1, 2, 3)), torch.full((len(x),), 0.5)], 1)


def masked(folder):
    audit(Calls(rounded), 0.15, X, Y, out=folder)
    return "report.html", "torch.round(x * 64) / 64"


def detector(folder):
    audit(Calls(lambda x: 20 * r(x)), 0.1, X, Y, defenses=[ConfidenceThreshold(0.6)], out=folder)
    return "report.html", "The detector stops"


def stopped(folder):
    audit(Calls(r), 0.05, X, Y, max_queries=100, out=folder)
    return "report.html", "Nothing is established"


def table(folder):
    rows, stated = loans(30, 0), unmask.TableThreat(threat(), 4)
    report = unmask.audit(pipeline("tree"), rows, threat=stated, effort="quick", left_out=[MARKUP], out=folder)
    return "report.html", f"{report.table.proofs.proved_safe} proved safe"


def uar(folder):
    (ata := folder / "ata.toml").write_text(TABLE.replace("classes = 10", "classes = 2"))
    x = torch.full((4, 1, 8, 8), 0.55)
    unmask.uar({MARKUP: Calls(brightness)}, x, [0] * 4, table=ata).save(folder)
    return "uar.html", f"{MARKUP} has a mean UAR"


@pytest.mark.parametrize("make", [images, masked, detector, stopped, table, uar])
def test_the_first_screen_answers_and_the_page_stands_alone(make, tmp_path):
    name, expected = make(tmp_path)
    address, asked = (tmp_path / name).as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        for screen in SCREENS.values():
            page = browser.new_page(viewport=screen)
            page.on("request", lambda request: asked.append(request.url))
            page.goto(address)
            answers = page.locator(".answers")
            assert answers.locator("dt").all_inner_texts() == ["Claim", "Holds", "Why", "Next"]
            assert expected in answers.inner_text()
            box = answers.bounding_box()
            assert box["y"] + box["height"] <= screen["height"]
            assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
            assert page.locator("script, [onerror]").count() == 0
            assert (MARKUP in page.inner_text("body")) == (make in (images, table, uar))
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        page.set_viewport_size({"width": 718, "height": 1000})  # A4 within its margins
        page.emulate_media(media="print")
        assert page.evaluate("document.documentElement.scrollWidth") <= 718
    assert {url for url in asked if not url.startswith("data:")} == {address}

"""The README and the docs: every Python sample runs, on a small budget, and every link leads somewhere."""

import re
import runpy
import textwrap
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from torch.nn.utils import parameters_to_vector

from sb3_ext.acceleration import capture_obstacle
from sb3_ext.policy_gradient.baselines import BASELINES
from sb3_ext.q_learning.heads import HEADS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def samples(page):
    blocks = FENCE.findall(page.read_text("utf-8"))
    return [textwrap.dedent(code) for language, code in blocks if language.startswith("py")]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def links(page):
    """Each local link's file and anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def learn_briefly(model, budget, *args, **kwargs):
    """``learn`` with a warm-up cut to fit the budget. It must make updates, and they must move the weights."""
    if hasattr(model, "learning_starts"):
        model.learning_starts = min(model.learning_starts, budget - 50)
    updates, before = model._n_updates, parameters_to_vector(model.policy.parameters()).detach()
    model.learn(budget, *args, **kwargs)
    assert model._n_updates > updates
    assert not th.equal(parameters_to_vector(model.policy.parameters()), before)
    return model


@pytest.fixture
def run_samples(tmp_path, monkeypatch):
    """Runs a page's samples in one namespace. A budget written like 50_000 is cut; one written like 5000 is kept."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(BaseAlgorithm, "learn_briefly", learn_briefly, raising=False)

    def run(page):
        names = {"__name__": "sample"}
        for sample in samples(page):
            exec(
                compile(re.sub(r"\.learn\(\d+(_\d{3})+", ".learn_briefly(200", sample), f"<{page.name}>", "exec"), names
            )
        return names

    with patch.dict(HEADS), patch.dict(BASELINES):
        yield run


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_the_samples_run(page, run_samples):
    run_samples(page)


def test_the_sample_head_is_trained_and_may_be_captured(run_samples):
    model = run_samples(DOCS / "architecture.md")["model"]
    assert model.logger.name_to_value["train/loss"] > 0
    assert model.return_distribution(model.get_env().reset())[0].shape == (1, 2, 16)
    assert capture_obstacle(model.q_net) is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_every_picture_is_shown():
    assert {path.resolve() for path in DOCS.glob("images/*")} <= {path for page in PAGES for path, _ in links(page)}


@pytest.mark.parametrize("module", ["sb3_ext", "sb3_ext.atari", "sb3_ext.nn", "sb3_ext.plots", "sb3_ext.zoo"])
def test_the_reference_has_every_public_name(module):
    listed = set(re.findall(r"^::: (\S+)", prose(DOCS / "api.md"), re.MULTILINE))
    assert {f"{module}.{name}" for name in import_module(module).__all__} <= listed


def test_the_home_page_keeps_only_the_links_that_the_site_can_follow():
    relinked = runpy.run_path(str(DOCS / "hooks.py"))["relinked"]
    readme = "[a](docs/speed.md#method) ![b](docs/images/b.png) [c](CHANGELOG.md) [d](https://example.org) [e](#limits)"
    assert relinked(readme) == "[a](speed.md#method) ![b](images/b.png) c [d](https://example.org) [e](#limits)"

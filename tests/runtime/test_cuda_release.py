"""A card that JAX does not use gets the remedy that suits it."""

import re

import jax
import pytest

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.runtime import cuda_release
from rnnjax._src.runtime.devices import find_devices


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def answers(text):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{text}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return answers


@pytest.mark.parametrize(
    ("shown", "installed", "expected"),
    [
        ("7.5, 580.82.07", [], r'^pip install "jax\[cuda13\]"$'),
        ("12.0, 590.44", [13], "LD_LIBRARY_PATH"),
        ("8.9, 550.54.15", [], r'^pip install "jax\[cuda12\]"'),
        ("8.9, 550.54.15", [12], "LD_LIBRARY_PATH"),
        ("7.0, 580.82.07", [13], r"^pip uninstall jax-cuda13-plugin.*cuda12"),
        ("12.0, 580.82.07\n6.1, 580.82.07", [], r'^pip install "jax\[cuda12\]"'),
        ("8.6, 515.65", [12], "from 515 to 525"),
        ("3.7, 470.256.02", [], "5.2 or more"),
        ('Field "compute_cap" is not a valid field to query.', [], "cuda13.*cuda12"),
    ],
)
def test_the_remedy_suits_the_card_and_the_driver(nvidia_smi, monkeypatch, shown, installed, expected):
    nvidia_smi(shown)
    monkeypatch.setattr(cuda_release, "installed_releases", lambda: installed)
    assert re.search(expected, cuda_release.remedy())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_needs_cuda_12_names_it(nvidia_smi):
    nvidia_smi("6.1, 580.82.07")
    with pytest.raises(ConfigError, match=r'finds no GPU.*pip install "jax\[cuda12\]"'):
        find_devices("gpu")

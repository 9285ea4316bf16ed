import gc
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import cycleworld_core as cw
from cycleworld_app.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # Tiny models gain nothing from more, and tests run beside servers.


def pytest_addoption(parser):
    parser.addoption("--reference-dir", type=Path, default=Path(__file__).parent / "reference")


def pytest_collection_finish():
    gc.freeze()  # Or every collection would search all the imported libraries.


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CYCLEWORLD_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(scope="session")
def balls():
    return cw.load_world("balls")


@pytest.fixture(scope="session")
def islands():
    return cw.load_world("islands")


@pytest.fixture
def cli(capsys):
    """Run a command in this process. It must succeed, or with `refused` be refused in a line or two."""

    def run(*arguments, refused=None):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        if refused is None:
            assert status == 0, err
        else:
            assert status == 2 and refused in err and err.count("\n") <= 2, err
        return out

    return run

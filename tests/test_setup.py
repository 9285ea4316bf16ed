"""The Makefile's first step. Nothing is installed: the commands are recorded instead."""

import runpy
import shutil
from pathlib import Path

import pytest

from support import ROOT


@pytest.fixture
def make_venv(tmp_path, monkeypatch):
    """Run it on a pretended computer, and return the commands that it gave."""
    main = runpy.run_path(str(ROOT / "tools" / "make_venv.py"))["main"]
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCH", raising=False)

    def run(python="3.12.1", system="Linux", machine="x86_64", glibc="2.36", driver=False, fails=lambda command: False):
        commands = []

        def call(command, **_):
            commands.append(" ".join(command[2:]))
            Path(".venv").mkdir(exist_ok=True)
            return int(fails(commands[-1]))

        monkeypatch.setattr("platform.python_version", lambda: python)
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr("platform.machine", lambda: machine)
        monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
        monkeypatch.setattr("platform.mac_ver", lambda: ("15.1", ("", "", ""), machine))
        monkeypatch.setattr("subprocess.call", call)
        monkeypatch.setitem(main.__globals__, "has_nvidia_driver", lambda: driver)
        main()
        return commands

    return run


@pytest.mark.parametrize(
    "computer, words",
    [
        ({"python": "3.10.13"}, "Python 3.11 to 3.14"),
        ({"python": "3.15.0"}, "Python 3.11 to 3.14"),
        ({"glibc": "2.17"}, "no wheels"),
        ({"system": "Darwin"}, "Apple silicon"),
        ({"fails": lambda command: True}, "python3-venv"),
    ],
)
def test_a_failed_attempt_leaves_nothing_in_the_way_of_the_next(make_venv, computer, words):
    with pytest.raises(SystemExit, match=words):
        make_venv(**computer)
    assert make_venv(system="Darwin", machine="arm64") == ["venv .venv"]


def test_a_venv_that_cannot_serve_is_named_and_kept(make_venv):
    Path(".venv").mkdir()
    with pytest.raises(SystemExit, match="Delete that folder"):
        make_venv()
    assert Path(".venv").exists()


def test_with_a_driver_the_usual_build_is_left_to_pip(make_venv):
    assert make_venv(driver=True) == ["venv .venv"]


@pytest.mark.parametrize("at_hand", [True, False])
def test_without_a_driver_the_cpu_build_is_tried_and_its_absence_is_no_failure(make_venv, at_hand):
    _, *installs = make_venv(fails=lambda command: "torch" in command and not at_hand)
    assert all("+cpu" in command for command in installs)
    assert ["--index-url" in command for command in installs] == ([False] if at_hand else [False, True])

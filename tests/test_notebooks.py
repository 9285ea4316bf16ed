"""The notebooks, and the examples in the manual."""

import re
import shlex
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import cycleworld_core as cw
from cycleworld_app.cli.parser import build_parser
from cycleworld_app.widget import Playground
from support import ENVIRONMENT, ROOT, wait_until

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    stored = [kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())]
    assert any(kind.startswith("image/") for kind in stored) and sum(p.stat().st_size for p in NOTEBOOKS) < 3e6
    assert notebook.cells[0].source.splitlines()[0].endswith("?") and notebook.cells[-1].source.startswith("## Answer")
    client = NotebookClient(notebook, timeout=600, skip_cells_with_tag="needs-gpu")
    client.execute(cwd=tmp_path, env={**ENVIRONMENT, "PATH": f"{sys.prefix}/bin:{ENVIRONMENT['PATH']}"})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any(re.match("image/", kind) for o in outputs for kind in o.get("data", ()))
    assert not any("False" in output.get("text", "") for output in outputs)


def test_the_commands_that_pages_and_notebooks_show_parse():
    cells = [cell.source for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells]
    text = "\n".join([*cells, *(page.read_text("utf-8") for page in PAGES)]).replace("\\\n", " ")
    commands = re.findall(r"^cycleworld (.*)", text, re.MULTILINE)
    commands += re.findall(r"`cycleworld ([^`]* --out [^`]*)`", text)
    assert len(commands) > 20
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True))
        with pytest.raises(cw.Refusal, match="no-such-flag"):
            build_parser().parse_args([*shlex.split(command, comments=True), "--no-such-flag"])


def test_the_widgets_controls_act_while_it_plays(balls):
    playground = Playground(balls, seconds=60)
    poster = playground.picture.value
    playground.play()
    try:
        wait_until(lambda: playground.session and playground.session.made > 1)
        playground.cgi.value, playground.k.value, playground.live.value = True, 2, "gravity pulls right"
        history = playground.session.sides[0].history
        wait_until(lambda: history[-1].text == "gravity pulls right")
    finally:
        playground.stop()
    assert history[-1].guidance.k == 2 and playground.picture.value != poster
    assert list(playground.chart.data[0].y) == [chunk.discrepancy for chunk in history[1:]]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_python_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, names = page.read_text("utf-8"), {}
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target

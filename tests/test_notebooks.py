"""The notebooks, and the examples in the manual."""

import re
import shlex
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from cycleworld_app.cli.parser import build_parser
from cycleworld_app.widget import Playground
from support import ENVIRONMENT, ROOT, wait_until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    client = NotebookClient(notebook, timeout=600, skip_cells_with_tag="needs-gpu")
    client.execute(cwd=tmp_path, env={**ENVIRONMENT, "PATH": f"{sys.prefix}/bin:{ENVIRONMENT['PATH']}"})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any(re.match("image/|text/html|application/vnd.plotly", kind) for o in outputs for kind in o.get("data", ()))
    assert not any("False" in output.get("text", "") for output in outputs)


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
def test_a_pages_python_runs_its_commands_parse_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, names = page.read_text("utf-8"), {}
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for line in re.findall(r"^cycleworld (.*)", text.replace("\\\n", " "), re.MULTILINE):
        assert build_parser().parse_args(shlex.split(line, comments=True)).run
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target

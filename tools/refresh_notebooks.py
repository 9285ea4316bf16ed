"""Run the notebooks and keep the outputs that GitHub can show: python tools/refresh_notebooks.py [NOTEBOOK ...]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
SHOWN = ("image/jpeg", "image/png", "text/markdown", "text/plain")  # in order of preference


def static(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Without logs, progress bars and widgets, and with one form of each result."""
    kept = []
    for output in outputs:
        data = output.get("data", {})
        if output.get("name") == "stdout":
            kept.append(output)
        elif data and not any("widget" in kind for kind in data):
            kind = next(kind for kind in SHOWN if kind in data)
            kept.append(nbformat.v4.new_output("display_data", {kind: data[kind]}))
    return kept


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    with TemporaryDirectory() as folder:
        options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        NotebookClient(notebook, timeout=1200, skip_cells_with_tag="needs-gpu", **options).execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = static(cell.outputs)
    notebook.metadata.pop("language_info", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(NOTEBOOKS.glob("*.ipynb")):
        print(path.name, flush=True)
        refresh(path)

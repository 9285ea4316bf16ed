"""The product outside the checkout: as a wheel, and as a Space starts it."""

import json
import runpy
import socket
import subprocess
import sys
import zipfile
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import pytest

import cycleworld_core as cw
from support import ENVIRONMENT, RED, ROOT, wait_until

# An editable install must not lend its files: its .pth entries are dropped before anything is imported.
ALONE = f"import sys; sys.path[:] = [p for p in sys.path if p not in {[str(ROOT), str(ROOT / 'app')]}]; "
OFFLINE = {**ENVIRONMENT, "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}


def serves_the_page(command, folder, environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(command, cwd=folder, env={**environment, "GRADIO_SERVER_PORT": str(port)}) as process:
        found = []

        def answers():
            assert process.poll() is None
            try:
                found.append(json.load(build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/config")))
            except (URLError, ConnectionError):
                return False
            return True

        try:
            wait_until(answers)
        finally:
            process.kill()
    return found[0]["title"] == "Cycle-World"


def test_the_wheel_generates_and_serves_offline(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (entry_points,) = (tmp_path / "site").glob("*.dist-info/entry_points.txt")
    assert "cycleworld = cycleworld_app.cli:main" in entry_points.read_text()
    command = [sys.executable, "-c", ALONE + "from cycleworld_app.cli import main; sys.exit(main())"]
    environment = {**OFFLINE, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [*command, "generate", "--world", "balls", "--prompt", RED, "--out", "run"],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    assert len(cw.Run.load(tmp_path / "run").chunks) == 7
    assert serves_the_page([*command, "app"], tmp_path, environment)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_space_gets_only_the_projects_files_and_starts(tmp_path):
    runpy.run_path(str(ROOT / "tools" / "publish_space.py"))["stage"](tmp_path)
    assert {p.name for p in tmp_path.iterdir()} == {
        "app",
        "cycleworld_core",
        "assets",
        "requirements.txt",
        "LICENSE",
        "README.md",
    }
    assert "app_file: app/launch.py" in (tmp_path / "README.md").read_text() and not any(tmp_path.rglob("*.pyc"))
    start = "sys.path.insert(0, 'app'); import runpy; runpy.run_path('app/launch.py', run_name='__main__')"
    assert serves_the_page([sys.executable, "-c", ALONE + start], tmp_path, OFFLINE)


def test_the_assets_stay_small():
    sizes = [path.stat().st_size for path in (ROOT / "assets").rglob("*") if path.is_file()]
    assert max(sizes) < 10e6 and sum(sizes) < 25e6

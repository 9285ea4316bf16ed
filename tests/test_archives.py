"""Zip files that cannot be read."""

import zipfile

import pytest

from cycleworld_core.errors import Refusal
from cycleworld_core.playground.archive import unpack_runs


@pytest.mark.parametrize("names", [["run.json"], ["left/run.json", "right/run.json"]])
def test_a_zip_with_a_password_is_refused_by_name(tmp_path, names):
    with zipfile.ZipFile(tmp_path / "locked.zip", "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
            archive.getinfo(name).flag_bits |= 1  # encrypted
    with pytest.raises(Refusal, match="has a password"):
        unpack_runs(tmp_path / "locked.zip", tmp_path / "out")

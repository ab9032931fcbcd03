import tarfile

import pytest


@pytest.fixture
def format_1_set(tmp_path, pytestconfig):
    """A copy of the stored set that format 1's release prepared."""
    with tarfile.open(pytestconfig.rootpath / "tests/formats/1.tar.xz") as archive:
        members = (member for member in archive if member.name.split("/")[0] == "data")
        archive.extractall(tmp_path / "stored", members, filter="data")
    return tmp_path / "stored/data"

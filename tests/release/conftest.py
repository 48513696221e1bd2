import tarfile

import pytest

from tests.release.cases import ARCHIVE


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """For each case, a folder with the release's `model.pt`, `run/` and `expected.pt`."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder

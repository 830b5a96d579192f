import pytest

from lopt.datasets import from_file


@pytest.fixture
def read(tmp_path):
    """Writes text or bytes to a file, and reads it as a data set."""

    def read(content, reader=from_file, **options):
        path = tmp_path / "données 1.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reader(path, **options)

    return read

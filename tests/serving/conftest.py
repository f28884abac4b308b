import pytest
from support.engines import plugged_in


@pytest.fixture(scope="session", autouse=True)
def _plugged_in(tmp_path_factory):
    with plugged_in(tmp_path_factory.mktemp("site")):
        yield

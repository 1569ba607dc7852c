import os

import pytest


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder for this run that every test process sees."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

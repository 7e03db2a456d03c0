import pytest

from released.checkpoint import save_checkpoint


@pytest.fixture(scope="session")
def released_model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("released"))

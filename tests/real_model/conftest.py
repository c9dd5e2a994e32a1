import pytest
from support.real_model import serve_real_model


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    with serve_real_model(tmp_path_factory.mktemp("real-model")) as served:
        yield served

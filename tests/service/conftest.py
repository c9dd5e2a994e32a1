import sys

import pytest
from service.shops import EXAMPLES, Servers


@pytest.fixture(scope="module")
def example():
    """The example's package, imported for one module's tests alone, since other tests have a `shop` of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        import shop.provider
        import shop.service

        yield shop
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as made:
        yield made

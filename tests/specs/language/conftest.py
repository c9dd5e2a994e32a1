from pathlib import Path

import pytest

from jalon.specs.language.faults import Faults
from jalon.specs.language.loading import compile_file


@pytest.fixture(scope="session")
def depot():
    return Path(__file__).with_name("depot.tb").read_text()


@pytest.fixture
def compiled(write):
    return lambda text, name="main.tb", **options: compile_file(write(name, text), **options)


@pytest.fixture
def faults(compiled):
    def faults(text, name="main.tb"):
        with pytest.raises(Faults) as caught:
            compiled(text, name)
        return caught.value.faults

    return faults

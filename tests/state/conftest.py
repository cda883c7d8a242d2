import pytest


@pytest.fixture
def nb():
    from one_process import OneProcess

    return OneProcess()

import pytest

from tests.serve.openai.serving import Puppet, serving, tiny_model


@pytest.fixture(scope="module")
def puppet():
    return Puppet()


@pytest.fixture(scope="module")
def models(puppet):
    return {"tiny": tiny_model(), "org/base": tiny_model(template=""), "puppet": tiny_model(puppet)}


@pytest.fixture(scope="module")
def client(models):
    with serving(models) as client:
        yield client

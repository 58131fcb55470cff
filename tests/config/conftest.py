import textwrap

import pytest

from dispatcher.config import load_role
from dispatcher.errors import ConfigError


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write


@pytest.fixture
def load(write):
    """Loads a role from its text, with only the variables that are given as keywords."""

    def load(content="name: Lead", *, model=None, **env):
        return load_role(write("role.yaml", content), model=model, env=env)

    return load


@pytest.fixture
def refusal(load):
    """The message with which a role is refused, which must be one short, printable line."""

    def refusal(*args, **kwargs):
        with pytest.raises(ConfigError) as caught:
            load(*args, **kwargs)
        message = str(caught.value)
        assert message.isprintable() and len(message) < 500
        return message

    return refusal

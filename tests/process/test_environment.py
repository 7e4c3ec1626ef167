import os

import pytest

from autopart.process.environment import environment_defaults


def test_defaults_last_for_their_scope_and_leave_the_users_own(monkeypatch):
    monkeypatch.setenv("AUTOPART_TEST_OWN", "own")
    before = dict(os.environ)
    defaults = {"AUTOPART_TEST_OWN": "default", "AUTOPART_TEST_NEW": "default"}
    with pytest.raises(ZeroDivisionError), environment_defaults(defaults):
        assert [os.environ[name] for name in defaults] == ["own", "default"]
        raise ZeroDivisionError
    assert dict(os.environ) == before

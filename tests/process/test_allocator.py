import platform
import sys

import pytest

from tests.support.processes import finished

SCRIPT = """
import contextlib
from autopart.process.allocator import keeping_freed_memory
from tests.support.page_faults import freed_memory_is_kept

scopes = [contextlib.ExitStack(), contextlib.ExitStack()]
for scope in scopes:
    scope.enter_context(keeping_freed_memory())
print(freed_memory_is_kept())
for scope in scopes:  # the first to begin ends first
    scope.close()
    print(freed_memory_is_kept())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(
    ("variables", "is_kept"),
    [({}, "True True False"), ({"MALLOC_MMAP_MAX_": "99"}, "False False False")],
)
def test_freed_memory_is_kept_in_any_scope_unless_the_user_has_tuned_malloc(variables, is_kept):
    assert finished(sys.executable, "-c", SCRIPT, **variables)[1].split() == is_kept.split()

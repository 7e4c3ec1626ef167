import platform
import sys

import pytest

from tests.support.processes import finished

SCRIPT = """
import resource
from autopart.common.allocator import keeping_freed_memory

def faults():
    bytearray(b"x") * 2**26
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(b"x") * 2**26
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with keeping_freed_memory():
    print(faults() > 16)
print(faults() > 16)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(
    ("variables", "faulting"), [({}, "False True"), ({"MALLOC_MMAP_MAX_": "99"}, "True True")]
)
def test_freed_memory_is_kept_unless_the_user_has_tuned_malloc(variables, faulting):
    assert finished(sys.executable, "-c", SCRIPT, **variables)[1].split() == faulting.split()

"""The public functions, each in a file named after it.

They take what the user gives (a model or a path, and options as keywords), check it, and call the
passes in order. Each imports torch only where it needs it, so that planning starts at once.
Read `_partition.py` first: it takes a model through every pass.
"""

from autopart.api._bench import bench
from autopart.api._export import export_to
from autopart.api._links import links
from autopart.api._parallelize import parallelize
from autopart.api._partition import default_folder, partition
from autopart.api._plan import compare, plan
from autopart.api._profile import profile
from autopart.api._run import run
from autopart.api._train import train
from autopart.api._verify import verify
from autopart.api.ranks import is_first_rank
from autopart.api.reading import read_plan, read_profile

__all__ = [
    "bench",
    "compare",
    "default_folder",
    "export_to",
    "is_first_rank",
    "links",
    "parallelize",
    "partition",
    "plan",
    "profile",
    "read_plan",
    "read_profile",
    "run",
    "train",
    "verify",
]

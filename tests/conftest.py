import gc
import os
import tempfile

import pytest
import torch
import torch.distributed as dist


def pytest_configure(config):
    # The workers inherit it. See `support/shared.py`.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="autopart-tests-")
        os.environ["AUTOPART_TESTS_SHARED"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks all of torch and Transformers again


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPART_CACHE", str(tmp_path / "cache"))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    if dist.is_initialized():  # a `Pipeline` of one rank leaves its process group, as documented
        dist.destroy_process_group()

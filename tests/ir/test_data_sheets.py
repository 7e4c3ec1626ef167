import json
import re

import pytest
import torch
from torch import nn

import autopart
from autopart.api.options import Devices
from autopart.errors import AutopartError, FileError
from autopart.ir import files
from autopart.ir.cluster import read_cluster
from autopart.ir.communicators import communicators
from autopart.ir.data_sheet_file import read_hardware
from autopart.ir.hardware import DATA_SHEETS, hardware_named
from autopart.ir.profile import Origin, Profile
from autopart.solve import stored
from autopart.solve.cost.nccl import communicator_bytes
from autopart.solve.cost.replicas import Replicas
from tests.support.profiles import chain_profile

CPU = chain_profile(1).origin
OWN = {
    "memory": "48GiB",
    "memory_bandwidth": "696GB/s",
    "float32_tflops": 37.4,
    "tf32_tflops": 74.8,
    "float16_tflops": 149.7,
    "architecture": "Ampere",
    "link": {"bandwidth": "25GB/s"},
}


def written(path, fields):
    path.write_text(json.dumps(fields))
    return path


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("RTX 2080 Ti", "rtx-2080-ti"),
        ("V100-SXM2-16GB", "v100"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("H100-SXM", "h100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_a_gpu_is_known_by_its_usual_names(typed, name):
    assert hardware_named(typed) == name


def test_a_name_that_fits_two_gpus_is_refused():
    with pytest.raises(AutopartError, match="Did you mean 'a100-40gb'"):
        hardware_named("A100")


def test_the_peak_is_that_of_the_units_that_take_the_precision():
    precisions = ("float32", "tf32", "float16", "bfloat16")
    peaks = {n: [DATA_SHEETS[n].peak_flops(p) / 1e12 for p in precisions] for n in ("h100", "t4")}
    assert peaks == {"h100": [67, 494.5, 989, 989], "t4": pytest.approx([8.1, 8.1, 65, 8.1])}


@pytest.mark.parametrize(
    ("origin", "flags", "bandwidth"),
    [
        (CPU, {"hardware": "h100"}, 360e9),
        (CPU, {"hardware": "l40s"}, 24e9),
        (CPU, {"hardware": "h100", "bandwidth": "5GB/s"}, 5e9),
        (Origin("estimated", "a100-80gb", True, 2**36, ""), {}, 240e9),
        (Origin("measured", "NVIDIA H200", True, 2**36, ""), {}, 360e9),
        (Origin("measured", "NVIDIA A100 80GB PCIe", True, 2**36, ""), {}, 12e9),
    ],
)
def test_a_gpu_has_its_usual_link_unless_one_is_given(origin, flags, bandwidth):
    cluster = Devices(**flags).resolve(8, origin)
    assert cluster.link(0, 7).bandwidth == bandwidth
    assert not cluster.assumptions()


def test_nvlink_ends_at_eight_gpus_and_the_plan_says_so():
    cluster = Devices("a100-80gb").resolve(16, CPU)
    assert [cluster.link(rank, rank + 1).bandwidth for rank in (6, 7, 8)] == [240e9, 20e9, 240e9]
    assert cluster.has_equal_devices
    assert "hosts of 8" in cluster.assumptions()[0]
    assert "PCIe joins all 16" in Devices("t4").resolve(16, CPU).assumptions()[0]
    given = Devices("a100-80gb", bandwidth="200GB/s").resolve(16, CPU)
    assert (given.network, given.assumptions()) == (None, [])


def test_unlike_gpus_of_a_host_share_the_slowest_link(tmp_path):
    hosts = [{"devices": [{"hardware": "h100"}, {"hardware": "l4"}]}]
    cluster = read_cluster(written(tmp_path / "cluster.json", {"hosts": hosts}), CPU)
    assert cluster.link(0, 1) == cluster.link(1, 0) == DATA_SHEETS["l4"].link


def test_fast_pcie_has_the_communicators_of_pcie():
    needed = communicators([0, 1], [(0, 1), (1, 0)], [], 1)
    slow, fast, nvlink = (
        communicator_bytes(needed, Replicas(Devices(name).resolve(2, CPU), 1, 1, id), False)
        for name in ("t4", "h100-pcie", "h100")
    )
    assert slow == fast < nvlink


def test_an_own_data_sheet_travels_in_profiles_and_plans(tmp_path):
    sheet = written(tmp_path / "my gpu.json", OWN)
    with autopart.without_weights():
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(2)))
    paths = tmp_path / "profile.json", tmp_path / "plan.json"
    autopart.profile(model, (torch.ones(4096, 2048),), paths[0], loss_fn=torch.mean, hardware=sheet)
    given = autopart.plan(paths[0], 2, paths[1], hardware=str(sheet))
    sheet.unlink()
    assert "the my gpu.json data sheet" in str(files.read(Profile, paths[0]).origin)
    assert stored.read_plan(paths[1]) == given
    again = autopart.plan(paths[0], 2)
    assert again.prediction.step_time == pytest.approx(given.prediction.step_time, rel=0.01)
    assert (again.cluster.devices[0].memory, again.cluster.link(0, 1).bandwidth) == (48 << 30, 25e9)
    edited = re.sub(r'(reached_float32_tflops": ?)[\d.]+', r"\g<1>7", paths[1].read_text())
    paths[1].write_text(edited)
    with pytest.warns(autopart.AutopartWarning, match="edited"):
        assert stored.read_plan(paths[1]).prediction.step_time > 3 * given.prediction.step_time


def test_a_cluster_file_finds_a_data_sheet_beside_itself(tmp_path):
    written(tmp_path / "nvl.json", {"like": "h100", "memory": "93GiB", "float16_tflops": 835})
    hosts = [{"devices": [{"hardware": "nvl.json", "count": 2}]}]
    device = read_cluster(written(tmp_path / "cluster.json", {"hosts": hosts}), CPU).devices[1]
    assert (device.memory, device.link) == (93 << 30, DATA_SHEETS["h100"].link)
    assert device.hardware.reached_tflops == pytest.approx(835 * 794.5 / 989)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"memory": None}, "it needs `memory`"),
        ({"memory": 48}, "is not a memory size"),
        ({"memory_bandwidth": 1555}, "`memory_bandwidth` must be"),
        ({"float16_tflops": 149.7e12}, "`float16_tflops` must be"),
        ({"reached_tflops": 150}, "over the peak"),
        ({"float16_tflop": 1}, "Did you mean 'float16_tflops'"),
        ({"architecture": "amper"}, "Did you mean 'ampere'"),
        ({"like": "h1000"}, "no data sheet for 'h1000'"),
        ({"name": "H100"}, "built-in"),
        ({"name": 'a"""\n'}, "`name` must be"),
    ],
)
def test_a_bad_data_sheet_is_explained(change, message, tmp_path):
    with pytest.raises(FileError, match=message) as raised:
        read_hardware(written(tmp_path / "gpu.json", OWN | change))
    assert "gpu.json" in str(raised.value)

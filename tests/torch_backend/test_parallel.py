"""Models split over real processes, which talk through gloo, or with --gpu through NCCL."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import unmoor
from tests import isolation
from tests.backends.test_arithmetic import SPECS
from tests.checkpoint.test_megatron_fixtures import NAMES, supplied
from tests.fixtures import checkpoint_path
from tests.tiny import LLAMA, random_graph
from unmoor.backends import devices
from unmoor.backends.sharding import Share, check_split, shard
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.containers.mosaic import Mosaic
from unmoor.model.graph import build_graph
from unmoor.model.weights import Tensor
from unmoor.nemo import lightning as nl
from unmoor.nemo.layout import parallel_sizes, trainer_placement


def scenario(name, device, *arguments, launcher=()):
    """Runs a function of scenarios.py where loopback is the only network."""
    command = [sys.executable, *launcher, "-m", "tests.torch_backend.scenarios", name, device, *map(str, arguments)]
    root = Path(__file__).parents[2]
    result = subprocess.run(isolation.isolated_command(command), cwd=root, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0 and result.stdout.split()[-1:] == ["passed"], result.stdout + result.stderr
    return result


@pytest.fixture
def devices_for(device_name):
    def check(ranks):
        try:
            devices.place(device_name, ranks)
        except unmoor.UnmoorError as error:
            pytest.skip(str(error))
        return device_name

    return check


def test_tensor_parallel_matches_one_process(devices_for):
    scenario("match", devices_for(2), "mixture_graph", 2, 1)


def test_pipeline_parallel_matches_a_fixture_and_a_dead_rank_ends_it_all(devices_for):
    scenario("lose_a_rank", devices_for(2))


def test_both_together_match_one_process_on_a_quantized_model(devices_for):
    scenario("match", devices_for(4), "quantized_graph", 2, 2)


def test_under_torchrun_rank_0_answers_and_the_others_exit_with_it(devices_for):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29583"]
    if not isolation.can_isolate():
        pytest.skip("torchrun listens on every interface")
    assert scenario("launched", devices_for(2), launcher=launcher).stdout.count("passed") == 1


def test_a_rank_reads_only_its_own_layers_and_keeps_only_its_own_slices():
    whole, read = random_graph(replace(SPECS["gpt"], vocab_size=300), biases=True), []
    noting = {
        name: replace(tensor, read=lambda name=name, tensor=tensor: read.append(name) or tensor.read())
        for name, tensor in whole.weights.items()
        if name != "head.weight"
    }
    graph = shard(build_graph(whole.spec, noting), Share(part=1, parts=2, stage=0, stages=2))
    assert not read
    arrays = {name: tensor.read() for name, tensor in graph.weights.items()}
    assert all(name.startswith(("tokens", "positions", "layers.0.")) for name in read)
    for name in ("tokens", "layers.0.q", "layers.0.attention_out", "layers.0.up", "layers.0.down"):
        own, all_of_it = arrays[f"{name}.weight"], whole.weights[f"{name}.weight"].read()
        assert 2 * own.size == all_of_it.size and np.shares_memory(own, all_of_it)


def test_a_rank_reads_only_the_saved_shards_that_hold_its_share():
    whole, read = random_graph(), set()
    weights = dict(whole.weights)
    for role, axis in {"up": 0, "down": 1}.items():
        pieces = np.split(weights[f"layers.0.{role}.weight"].read(), 4, axis)
        saved = [Tensor(p.shape, p.dtype, lambda n=n, p=p: read.add(n) or p) for n, p in enumerate(pieces)]
        weights[f"layers.0.{role}.weight"] = Mosaic.joined(role, saved, axis).rows()
    for tensor in shard(build_graph(LLAMA, weights), Share(part=1, parts=2)).weights.values():
        tensor.read()
    assert read == {2, 3}


@pytest.mark.parametrize("name", NAMES)
def test_shares_are_the_same_whatever_layout_was_saved(name):
    checkpoint = open_checkpoint(checkpoint_path(name), **supplied(name))
    saved = build_graph(checkpoint.spec, checkpoint.weights)
    joined = replace(saved, weights={name: Tensor.of(tensor.read()) for name, tensor in saved.weights.items()})
    for share in (Share(0, 2), Share(1, 2)):
        wanted = shard(joined, share).weights
        for key, tensor in shard(saved, share).weights.items():
            np.testing.assert_array_equal(tensor.read(), wanted[key].read(), strict=True)


@pytest.mark.parametrize(("sizes", "message"), [((4, 1), "6 attention heads.*one of 1, 2\\."), ((1, 3), "2 layers")])
def test_a_size_that_does_not_divide_names_those_that_do(sizes, message):
    with pytest.raises(unmoor.UnmoorError, match=message):
        check_split(LLAMA, *sizes)


@pytest.fixture
def two_gpus(monkeypatch):
    import torch

    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, answer in {"is_available": True, "device_count": 2, "get_device_capability": (8, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def test_auto_takes_gpus_and_never_more_than_there_are(two_gpus, monkeypatch):
    import torch

    assert [devices.place("auto", 2).device_of(rank) for rank in (0, 1)] == ["cuda:0", "cuda:1"]
    for arguments in [("auto", 2, 2), ("cuda:1", 2), ("cuda:2",)]:
        with pytest.raises(unmoor.UnmoorError, match="PyTorch sees 2"):
            devices.place(*arguments)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    assert devices.place("auto").device == "cpu"
    with pytest.raises(unmoor.UnmoorError, match="T4 is older"):
        devices.place("cuda")


def test_nemos_counts_become_parallel_sizes(two_gpus):
    assert parallel_sizes(4, 1, 1, 2) == parallel_sizes(1, 1, 2, 2) == {"tensor_parallel": 2, "pipeline_parallel": 2}
    trainer = nl.Trainer(accelerator="gpu", devices=2, strategy=nl.MegatronStrategy(1, 2))
    assert trainer_placement(trainer) == {"device": "auto", "tensor_parallel": 1, "pipeline_parallel": 2}
    assert trainer_placement(nl.Trainer(devices=[1]))["device"] == "cuda:1"
    assert trainer_placement(nl.Trainer(accelerator="cpu")) == {"device": "cpu"}
    for counts, message in [((4, 1, 2, 1), "give 4"), ((2, 2, 4, 1), "torchrun"), ((0, 1, 1, 1), "positive")]:
        with pytest.raises(unmoor.UnmoorError, match=message):
            parallel_sizes(*counts)


def test_a_launch_of_another_size_is_refused(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 3, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 3}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(unmoor.UnmoorError, match="torchrun started 3"):
        devices.place("torch:cpu", 2)

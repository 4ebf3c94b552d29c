"""What test_parallel.py runs, each in a process and a network namespace of its own."""

import contextlib
import sys
import time

import numpy as np
import psutil

import unmoor
from tests import isolation
from tests.checkpoint.test_megatron_fixtures import assert_matches, supplied
from tests.fixtures import checkpoint_path, expected
from tests.reference import ReferenceBackend
from tests.torch_backend import models
from unmoor.backends.devices import place
from unmoor.backends.protocol import BackendOptions, Pick, Span
from unmoor.backends.torch.team import Team

FIXTURE = "nemo1-swiglu-tp2-pp2"


def match(device, name, tensor, pipeline):
    open_graph = getattr(models, name)
    placement, alone = place(device, int(tensor), int(pipeline)), ReferenceBackend(open_graph(), block_size=32)
    with contextlib.closing(Team(open_graph, BackendOptions(cache_tokens=256), placement)) as team:
        errors = models.row_errors(models.all_logits(team), models.all_logits(alone))
        # An input that tips over to the next level spoils a few rows, and only slightly.
        assert np.median(errors) < 1e-5 and errors.max() < (0.02 if name == "quantized_graph" else 1e-5), errors
        prompt = [Span([5, 6, 7], 0, [1], 1)]
        np.testing.assert_allclose(team.hidden(prompt), alone.hidden(prompt), atol=1e-4)
        team.logits(prompt)
        [choice], ahead = team.choose_and_continue([Pick()], [0], [Span([0], 3, [1], 1)])
        wanted = alone.logits([Span([5, 6, 7, choice.token_id], 0, [1], 2)]).numpy()
        assert choice.token_id == wanted[0].argmax()
        np.testing.assert_allclose(ahead.numpy(), wanted[1:], atol=1e-4)
        if isolation.can_isolate():
            assert not isolation.listeners_off_loopback() and not isolation.outside_attempts()
    assert not psutil.Process().children()


def load_and_match(device, **sizes):
    options = {"dtype": "float32", "device": device, "cache_tokens": 4096} | supplied(FIXTURE)
    model = unmoor.load(checkpoint_path(FIXTURE), **options, **sizes)
    assert_matches(model, FIXTURE, expected(FIXTURE)["cases"][:1])
    return model


def lose_a_rank(device):
    """The rank is stopped first, so that the request is stuck in a collective when it dies."""
    model = load_and_match(device, pipeline_parallel=2)
    victim = max(psutil.Process().children(), key=lambda process: process.pid)
    victim.suspend()
    stream = model.stream("a", max_tokens=50)
    time.sleep(0.2)
    victim.kill()
    try:
        list(stream)
    except unmoor.EngineError as error:
        assert "Rank 1 of the split model was killed" in str(error), error
    else:
        raise AssertionError("the request outlived the rank")
    assert not model.healthy and not psutil.Process().children()


def launched(device):
    load_and_match(device, tensor_parallel=2).close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed")

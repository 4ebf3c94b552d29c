import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from tests.engine.scripted import EOS, SPEC, VOCAB, ScriptedBackend, answer_of, habitual, reciting, scripted_model
from unmoor import EngineError, Grammar, OverloadedError, RequestError, Settings

LONG = {"temperature": 0, "ignore_eos": True, "max_tokens": 60}
PASSAGE = list(range(100, 200))


def quoting(history):
    return np.eye(1, VOCAB, PASSAGE[len(history) % 100], np.float32)[0]


def test_a_prefix_is_reused_only_under_the_same_salt():
    prompt = list(range(21))
    with scripted_model() as model:
        outputs = [model.generate(prompt, cache_salt=salt, **LONG)[0] for salt in (None, None, "a", "a", "b")]
        [next_turn] = model.generate(prompt + outputs[0].token_ids, **LONG)
    assert [output.cached_tokens for output in outputs] == [0, 20, 0, 20, 0]
    assert next_turn.cached_tokens == 80
    assert len({output.text for output in outputs}) == 1


def test_samples_share_their_prompt():
    backend = ScriptedBackend()
    with scripted_model(backend) as model:
        outputs = model.generate(list(range(101)), n=8, max_tokens=1, prompt_logprobs=0)
        assert model.stats().prompt_tokens == 101
    assert sum(map(sum, backend.steps)) == 101 + 7
    assert all(output.cached_tokens == 0 and len(output.prompt_logprobs) == 101 for output in outputs)


def test_preemption_changes_no_answer():
    prompts, settings = [[first] * 9 for first in range(6)], {**LONG, "temperature": 1.5, "seed": 3, "logprobs": 1}
    with scripted_model() as roomy, scripted_model(ScriptedBackend(block_count=24)) as cramped:
        expected = [answer_of(output) for output in roomy.generate(prompts, **settings)]
        assert [answer_of(output) for output in cramped.generate(prompts, **settings)] == expected
        assert cramped.stats().preemptions > 0 == roomy.stats().preemptions


def test_quoting_takes_few_steps_and_gives_the_same_answer():
    with (
        scripted_model(ScriptedBackend(quoting)) as fast,
        scripted_model(ScriptedBackend(quoting), speculate=False) as slow,
    ):
        for model in (fast, slow):
            assert model.generate(PASSAGE, temperature=0, max_tokens=100, min_tokens=50)[0].token_ids == PASSAGE
        assert slow.stats().steps == 100 and slow.stats().drafted_tokens == 0
        assert fast.stats().steps == 100 - fast.stats().accepted_tokens <= 20


@pytest.mark.parametrize("min_tokens", [30, 31, 200])
def test_a_draft_runs_past_neither_min_tokens_nor_the_context(min_tokens):
    with scripted_model(ScriptedBackend(quoting)) as model:
        settings = {"min_tokens": min_tokens, "logit_bias": {EOS: 9}} if min_tokens < 100 else {}
        [output] = model.generate(PASSAGE, temperature=0, **settings)
    assert output.token_ids == ([*PASSAGE[:min_tokens], EOS] if settings else (PASSAGE * 2)[:156])


def test_drafting_backs_off_where_guesses_fail():
    eight_tokens = np.where(np.arange(VOCAB) < 8, 0, -99).astype(np.float32)
    with scripted_model(ScriptedBackend(lambda history: eight_tokens)) as model:
        model.generate([1], seed=0, max_tokens=250, n=4)
        assert model.stats().drafted_tokens < 0.25 * model.stats().generated_tokens


@pytest.mark.parametrize("leave", ["closing", "dropping", "cancelling"])
def test_a_reader_that_leaves_stops_its_work_and_frees_its_blocks(leave):
    backend = ScriptedBackend()
    backend.hold()

    async def cancelled():
        async def read():
            with model.astream([[1]] * 3, Settings(n=2, **LONG), incremental=False) as stream:
                await anext(stream)

        task = asyncio.create_task(read())
        await asyncio.to_thread(backend.wait_for_step)
        task.cancel()
        await asyncio.wait([task])

    with scripted_model(backend) as model:
        if leave == "cancelling":
            asyncio.run(cancelled())
        else:
            stream = model.stream([[1]] * 3, n=2, **LONG)
            backend.wait_for_step()
            assert (model.stats().running, model.stats().waiting, model.stats().cache_tokens_used) == (3, 3, 12)
            if leave == "closing":
                stream.close()
            else:
                del stream
        backend.allow()
        model.generate([2], max_tokens=1)
        assert backend.steps == [[1, 1, 1], [1]]
        assert (model.stats().running, model.stats().waiting, model.stats().cache_tokens_used) == (0, 0, 0)


def test_ctrl_c_ends_a_call_in_the_middle_of_a_step_and_the_model_goes_on():
    backend = ScriptedBackend()
    backend.hold()

    def interrupt():
        backend.wait_for_step()
        threading.Event().wait(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with scripted_model(backend) as model:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt) as traceback_that_holds_the_stream:
            model.generate([1], **LONG)
        backend.allow()
        model.generate([2, 3], max_tokens=1)
        assert backend.steps == [[1], [2]] and traceback_that_holds_the_stream


def test_pieces_that_pile_up_are_merged():
    with scripted_model(speculate=False) as model:
        stream = model.stream([1], logprobs=1, prompt_logprobs=0, **LONG)
        [whole] = model.generate([1], logprobs=1, prompt_logprobs=0, **LONG)
        assert [answer_of(piece) for piece in stream] == [answer_of(whole)]


def test_a_reader_that_stalls_has_a_bounded_backlog_and_loses_nothing(monkeypatch):
    monkeypatch.setattr("unmoor.engine.jobs.MOST_UNREAD", 5)
    with scripted_model() as model:
        stream = model.stream([1], **LONG)
        [whole] = model.generate([1], **LONG)
        assert stream._channel.queue.qsize() <= 5 + 2
        assert "".join(piece.text for piece in stream) == whole.text


def test_threads_and_event_loops_share_one_model():
    async def clients(first):
        async def client(token):
            return "".join([piece.text async for piece in model.astream([token], Settings(**LONG))])

        return await asyncio.gather(*(client(token) for token in range(first, first + 4)))

    with scripted_model() as model, ThreadPoolExecutor(3) as pool:
        texts = [text for some in pool.map(lambda first: asyncio.run(clients(first)), (0, 4, 8)) for text in some]
        assert texts == [output.text for output in model.generate([[token] for token in range(12)], **LONG)]


def test_a_full_queue_refuses_servers_until_it_drains():
    backend = ScriptedBackend()
    backend.hold()
    with scripted_model(backend, max_queued=3) as model:
        first = model.astream([[1], [2]], Settings(max_tokens=2))
        with pytest.raises(OverloadedError, match="2 sequences"):
            model.astream([[1], [2]], Settings(max_tokens=2))
        with pytest.raises(RequestError, match="2176 sequences"):
            model.astream([[1]] * 17, Settings(n=128))
        backend.allow()
        list(first)
        assert len(list(model.astream([[1], [2]], Settings(max_tokens=2), incremental=False))) == 2


def test_a_request_that_fails_midway_fails_no_other():
    backend = ScriptedBackend(lambda history: habitual(history) * (np.nan if history[0] == 9 and history[3:] else 1))
    with scripted_model(backend) as model:
        [expected] = model.generate([1], **LONG)
        backend.hold()
        broken = model.stream([[9], [8]], **LONG)
        cornered = model.stream([1], grammar=Grammar.regex("ab+"), bad_words=["b"])
        sound = model.astream([1], Settings(**LONG), incremental=False)
        backend.allow()
        for stream in (broken, cornered):
            with pytest.raises(RequestError, match="No token could be chosen"):
                list(stream)
        assert answer_of(next(sound)) == answer_of(expected) and model.healthy


def test_an_unforeseen_failure_is_logged_without_its_text(monkeypatch, caplog):
    monkeypatch.setattr("unmoor.text.decoding.TextStream.push", Mock(side_effect=KeyError("a secret")))
    with scripted_model() as model:
        with pytest.raises(EngineError, match="internal KeyError"):
            model.generate([1], **LONG)
        assert model.healthy
    assert "KeyError" in caplog.text and "secret" not in caplog.text


def test_when_the_engine_dies_health_says_so_and_every_request_fails():
    backend = ScriptedBackend(lambda history: 1 / 0, step_outputs=1)
    backend.hold()

    async def wait_for_all():
        streams = [model.astream([[1], [2]], Settings(n=2)) for _ in range(2)]
        backend.wait_for_step()
        readers = [anext(stream) for stream in streams] + [model.aembed([1]), model.alogits([1])]
        asyncio.get_running_loop().call_later(0.01, backend.allow)
        return await asyncio.gather(*readers, return_exceptions=True)

    with scripted_model(backend) as model:
        assert [type(result) for result in asyncio.run(wait_for_all())] == [EngineError] * 4
        assert not model.healthy
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            model.generate("a")


@pytest.mark.timeout(30)
@pytest.mark.parametrize("fault", [AssertionError, SystemExit])
def test_requests_fail_even_when_the_engine_dies_of_its_own_books(monkeypatch, fault):
    monkeypatch.setattr("unmoor.engine.cache.BlockPool.release", Mock(side_effect=fault))
    backend = ScriptedBackend()
    with scripted_model(backend) as model, pytest.raises(EngineError, match=fault.__name__):
        model.generate([1], max_tokens=1)
    assert backend.closed and model.stats().running == model.stats().cache_tokens_used == 0


def test_closing_fails_what_is_unfinished_and_frees_the_back_end():
    backend = ScriptedBackend(spec=replace(SPEC, context_length=10**6), block_count=10**6)
    with scripted_model(backend) as model:
        stream = model.stream([1], ignore_eos=True)
    assert backend.closed and not model.healthy
    with pytest.raises(EngineError, match="closed"):
        list(stream)


def test_a_dropped_model_ends_its_thread_but_not_under_a_reader():
    before, backend = set(threading.enumerate()), ScriptedBackend(reciting("Hello", after=1))
    stream = scripted_model(backend).stream([1], temperature=0)
    gc.collect()
    assert "".join(piece.text for piece in stream) == "Hello"
    del stream
    assert backend.closed and set(threading.enumerate()) <= before


@pytest.mark.timeout(30)
def test_collecting_a_model_does_not_wait_for_a_step_which_may_be_waiting_for_the_collector():
    backend = ScriptedBackend()
    backend.hold()
    stream = scripted_model(backend).stream([1])
    backend.wait_for_step()
    thread = stream._cancel.__self__._engine._thread
    del stream
    assert not backend.closed
    backend.allow()
    thread.join()
    assert backend.closed


def test_an_idle_engine_runs_no_code():
    calls = []
    threading.setprofile(lambda *event: calls.append(event[1]))
    try:
        model = scripted_model()
    finally:
        threading.setprofile(None)
    with model:
        model.generate([1], max_tokens=2)
        counts = [-1]
        while counts[-1] != len(calls):
            assert len(counts) < 20
            counts.append(len(calls))
            threading.Event().wait(0.3)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1] * 300, "300 tokens, but the model's context holds 256"),
        ([1] * 256, "256 tokens and needs room for 1 more"),
        ("a" * 10**6, "1000000 characters"),
        ("", "empty"),
        (["a", [], "c"], "empty.*prompt 2 of 3"),
        ([1, VOCAB], f"id {VOCAB}, but the model's ids go from 0 to {VOCAB - 1}"),
        ([-1], "id -1"),
        ([1, 2.0], "whole numbers"),
        ([[True]], "whole numbers"),
        (None, "not NoneType"),
        (b"text", "not bytes"),
        ([{"role": "user"}], "not dict"),
        ({"input_ids": [1, 2]}, "not dict"),
        (np.array(1), "not ndarray"),
        ("\ud800", "surrogate"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_at_the_call(prompt, message):
    with scripted_model() as model, pytest.raises(RequestError, match=message):
        model.stream(prompt)


def test_arrays_and_tensors_are_prompts():
    import torch

    with scripted_model() as model:
        for prompts in (np.array([[1, 2]]), torch.tensor([1, 2]), [torch.tensor([1, 2])]):
            assert model.stream(prompts).prompts == [[1, 2]]


def test_the_cache_and_max_context_bound_a_sequence_too():
    with scripted_model(ScriptedBackend(block_count=10)) as cramped, scripted_model(max_context=40) as capped:
        for model, limit in ((cramped, "KV cache holds 40 tokens.*--cache-tokens"), (capped, "context holds 40")):
            with pytest.raises(RequestError, match=f"41 tokens.*{limit}"):
                model.generate([1] * 41)
            [output] = model.generate([1] * 30, **LONG)
            assert (len(output.token_ids), output.finish_reason) == (10, "length")

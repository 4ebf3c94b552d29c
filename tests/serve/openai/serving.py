"""Tiny models behind a real server, and a client that checks every reply against the openai package's types."""

import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import openai

from tests.reference import ReferenceBackend, ReferenceLogits
from tests.text.kinds import tokenizer_of
from tests.tiny import LLAMA, random_graph
from unmoor.api import Model
from unmoor.serve.dialects import tensor_model
from unmoor.serve.registry import FixedRepository
from unmoor.serve.server import Server, ServerOptions

TOKENIZER = tokenizer_of("huggingface")
SPEC = replace(LLAMA, vocab_size=TOKENIZER.vocab_size, context_length=1024)
GRAPH = random_graph(SPEC)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)


class Puppet(ReferenceBackend):
    """A back end that, for one request at a time, wants to say what it is told to, and can be slow or fail."""

    def __init__(self):
        super().__init__(GRAPH, max_step_tokens=SPEC.context_length)
        self.say("")

    def say(self, text, then=TOKENIZER.eos_id, pause=0.0):
        self.script, self.then, self.pause = TOKENIZER.encode(text, add_special_tokens=False), then, pause

    def logits(self, spans):
        time.sleep(self.pause)
        rows = np.zeros((sum(span.outputs for span in spans), SPEC.vocab_size), np.float32)
        wanted = self.script.pop(0) if self.script else self.then
        if isinstance(wanted, Exception):
            raise wanted
        rows[:, wanted] = 50
        return ReferenceLogits(rows)


def tiny_model(backend=None, template=TEMPLATE, **options):
    tokenizer = TOKENIZER.replace(chat_template=template)
    return Model(backend or ReferenceBackend(GRAPH, block_count=1024), tokenizer, speculate=False, **options)


@contextmanager
def serving(models, api_key=None):
    """Gives a client of a server for the models, which are keyed by name."""
    repository = FixedRepository({name: {1: lambda model=model: tensor_model(model)} for name, model in models.items()})
    with Server(repository, ServerOptions(http_port=0, grpc_port=None, metrics_port=None, api_key=api_key)) as server:
        url = f"http://127.0.0.1:{server.ports.http}/v1"
        with openai.OpenAI(
            base_url=url, api_key=api_key or "-", max_retries=0, _strict_response_validation=True
        ) as client:
            yield client


def eventually(condition):
    while not condition():  # pytest's time limit ends a wait that would not
        time.sleep(0.005)

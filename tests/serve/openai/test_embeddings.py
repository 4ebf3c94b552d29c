import numpy as np
import openai
import pytest

from tests.serve.openai.serving import SPEC, TOKENIZER

TEXTS = ["The value of the expression", "東京"]
IDS = [TOKENIZER.encode(text) for text in TEXTS]


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
@pytest.mark.parametrize(("given", "count"), [(TEXTS, 2), (IDS, 2), (TEXTS[0], 1), (IDS[0], 1)])
def test_embeddings_arrive_exactly(client, models, given, count, encoding):
    # The package asks for base64 and decodes it, which its strict check does not expect.
    client = client.with_options(_extra_kwargs={"_strict_response_validation": encoding == "float"})
    reply = client.embeddings.create(model="tiny", input=given, encoding_format=encoding, dimensions=SPEC.hidden_size)
    assert [item.index for item in reply.data] == list(range(count))
    assert np.array_equal(np.float32([item.embedding for item in reply.data]), models["tiny"].embed(TEXTS[:count]))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, IDS[:count]))


def test_normalizing_can_be_asked_for(client):
    reply = client.embeddings.create(model="tiny", input="a", encoding_format="float", extra_body={"normalize": True})
    assert np.linalg.norm(reply.data[0].embedding) == pytest.approx(1)

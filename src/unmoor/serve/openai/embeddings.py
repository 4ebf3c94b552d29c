"""/v1/embeddings"""

import base64
from typing import TYPE_CHECKING

from starlette.responses import Response

from unmoor.errors import RequestError
from unmoor.serve.http import json_response
from unmoor.serve.openai.fields import EmbeddingFields, as_prompts
from unmoor.serve.prompts import embedding_prompts
from unmoor.serve.served import Served

if TYPE_CHECKING:
    from unmoor.api import Model


async def embed(served: Served, model: "Model", fields: EmbeddingFields) -> Response:
    if fields.dimensions not in (None, size := model.spec.hidden_size):
        raise RequestError(f"This model's embeddings have {size} `dimensions`, and cannot be shortened.", "dimensions")
    inputs = as_prompts(fields.input, "input")
    with served.track(len(inputs)) as trace:
        prompts = await embedding_prompts(model, inputs)
        vectors = await model.aembed(prompts, normalize=fields.normalize)
        trace.respond()
    packed = fields.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": i, "embedding": base64.b64encode(vector).decode() if packed else vector}
        for i, vector in enumerate(vectors)
    ]
    tokens = sum(map(len, prompts))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": served.name, "data": data, "usage": usage})

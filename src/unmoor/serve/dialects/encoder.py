"""An encoder's tensors: embeddings, and predictions for masked tokens."""

import numpy as np
import orjson

from unmoor.errors import RequestError
from unmoor.serve.dialects.table import Dialect, Input, decode_texts
from unmoor.serve.prompts import embedding_prompts
from unmoor.serve.tensors import Replies, Signature, TensorRequest, TensorSpec

DEFAULT_PREDICTIONS = 5
MAX_PREDICTIONS = 100


class Encoder(Dialect):
    backend = "unmoor"
    default_batch_size = 128
    default_decoupled = False
    inputs = (Input("text_input", "BYTES", optional=False), Input("top_k", "INT32"))
    outputs = (TensorSpec("embedding", "FP32", (-1,)), TensorSpec("predictions", "BYTES", (1,)))

    @classmethod
    def describe(cls, decoupled: bool | None, max_batch_size: int | None) -> Signature:
        return super().describe(False, max_batch_size)

    async def infer(self, request: TensorRequest) -> Replies:
        self.refuse_parameters(request.parameters)
        texts = decode_texts("text_input", request.inputs["text_input"].ravel().tolist())
        counts = [self.read(request.inputs, row).get("top_k", DEFAULT_PREDICTIONS) for row in range(len(texts))]
        if not all(0 < count <= MAX_PREDICTIONS for count in counts):
            raise RequestError(f"Input 'top_k' must be from 1 to {MAX_PREDICTIONS}.", "top_k")
        wanted = request.outputs or self.signature.output_specs
        prompts, reply = await embedding_prompts(self.model, texts), {}
        if "embedding" in wanted:
            reply["embedding"] = await self.model.aembed(prompts)
        if "predictions" in wanted and self.model.spec.head == "masked_lm":
            masked = [self.model.tokenizer.mask_id in ids for ids in prompts]
            rows = [await self._predict(*row) for row in zip(texts, counts, masked, strict=True)]
            reply["predictions"] = np.array([[row] for row in rows], object)
        if not reply:
            raise RequestError("This model has no masked-token head, so it has no 'predictions'.", "predictions")
        yield reply, True

    async def _predict(self, text: str, count: int, masked: bool) -> bytes:
        masks = await self.model.afill_mask(text, count) if masked else []
        return orjson.dumps([[prediction._asdict() for prediction in mask] for mask in masks])

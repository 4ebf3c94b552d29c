import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import torch
import transformers

import unmoor
from tests.fixtures import SMOL
from tests.serve.openai.serving import serving

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = {
    "Describe a person": record(
        name={"type": "string", "maxLength": 20}, age={"type": "integer", "minimum": 0, "maximum": 120}
    ),
    "Rate a film": record(mood={"enum": ["good", "bad", "så där"]}, score={"type": "number", "maximum": 10}),
    "List three colours": {
        "type": "array",
        "items": {"type": "string", "pattern": "^[a-z]{3,8}$"},
        "minItems": 3,
        "maxItems": 3,
    },
    "Plan a meeting": record(
        day={"type": "string", "format": "date"}, room={"anyOf": [{"type": "null"}, record(big={"type": "boolean"})]}
    ),
    "Give two ends of a line": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x={"type": "integer"}, y={"type": "integer"})}},
}


def test_sampled_replies_follow_their_schemas():
    with serving({"smol": unmoor.load(SMOL, threads=1)}) as client, ThreadPoolExecutor() as pool:

        def sample(question):
            return client.chat.completions.create(
                model="smol",
                messages=[{"role": "user", "content": f"{question}, as JSON."}],
                response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS[question]}},
                n=20,
                seed=0,
                max_tokens=48,
            )

        replies = dict(zip(SCHEMAS, pool.map(sample, SCHEMAS), strict=True))
    for question, reply in replies.items():
        whole = [choice.message.content for choice in reply.choices if choice.finish_reason != "length"]
        assert len(whole) >= 10 and len(set(whole)) > 1
        for text in whole:
            jsonschema.validate(json.loads(text), SCHEMAS[question], format_checker=jsonschema.FormatChecker())


def test_minilm_is_pooled_normalized_and_cut_as_its_files_say():
    texts = ["A ship leaves its mooring.", "", "naïve café 東京 🙂", "far too long " * 200]
    with serving({"minilm": unmoor.load(f"hf:{MINILM}", dtype="float32", threads=1)}) as client:
        reply = client.embeddings.create(model="minilm", input=texts, encoding_format="float")
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(MINILM),
        transformers.AutoModel.from_pretrained(MINILM),
    )
    for text, item in zip(texts, reply.data, strict=True):
        with torch.no_grad():
            states = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt")).last_hidden_state
        expected = torch.nn.functional.normalize(states.mean(1))[0].numpy()
        np.testing.assert_allclose(item.embedding, expected, atol=1e-4)

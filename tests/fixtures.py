"""Where the test models are."""

import json
from pathlib import Path

CHECKPOINTS = Path(__file__).parent / "checkpoints"
SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "hf:openai-community/gpt2"


def expected(name):
    return json.loads((CHECKPOINTS / name / "expected.json").read_text())


def checkpoint_path(name):
    return CHECKPOINTS / name / expected(name)["checkpoint"]

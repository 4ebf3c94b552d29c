"""Asks a server with NeMo's own query classes, and prints their answers."""

import json
import sys
from unittest.mock import MagicMock

sys.modules["torch"] = MagicMock()  # they import it and never use it

from nemo_deploy.llm import NemoQueryLLM, NemoQueryLLMHF, NemoQueryLLMPyTorch, NemoQueryvLLM  # noqa: E402


def texts(completion):
    return completion["choices"][0]["text"].tolist()


prompts, answers = json.loads(sys.argv[1]), []
for url in sys.argv[2:]:
    scored = NemoQueryLLMPyTorch(url, "model").query_llm(
        prompts, max_length=8, top_k=1, compute_logprob=True, n_top_logprobs=2
    )
    scores = scored["choices"][0]["logprobs"]
    answers.append(
        {
            "texts": [
                texts(scored),
                NemoQueryLLM(url, "model").query_llm(prompts, max_output_len=8, stop_words_list=["never"]).tolist(),
                texts(NemoQueryLLMHF(url, "model").query_llm(prompts, max_length=8, use_greedy=True)),
                texts(NemoQueryvLLM(url, "model").query_llm(prompts, max_tokens=8, top_k=1)),
            ],
            "log_probs": scores["token_logprobs"].tolist(),
            "top_logprobs": scores["top_logprobs"],
        }
    )
print(json.dumps(answers))

"""Drives OpenVINO GenAI, in its own environment: a line of JSON clients in, a line of JSON completions out.

The pipeline is called directly with token ids and picks tokens greedily. It pays for no HTTP, no tokenizer and no
random sampling, all of which the servers do.
"""

import json
import sys
import time
from itertools import count
from typing import Any

import numpy as np
import openvino
import openvino_genai

Record = dict[str, Any]


class Driver:
    def __init__(self, folder: str, settings: Record) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        for name, value in settings["scheduler"].items():
            setattr(scheduler, name, value)
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings["properties"])
        self._generation = settings["generation"]
        self._request_ids = count()

    def run(self, clients: list[list[Record]]) -> list[Record]:
        """Step the pipeline until every client has had all its requests answered, one after the other."""
        unanswered = [list(requests) for requests in clients]
        for requests in unanswered:
            self._send(requests[0])
        while any(unanswered):
            self._pipeline.step()
            for requests in filter(None, unanswered):
                if self._receive(requests[0]):
                    del requests[0]
                    if requests:
                        self._send(requests[0])
        return [self._completion(request) for requests in clients for request in requests]

    def _send(self, request: Record) -> None:
        config = openvino_genai.GenerationConfig(
            max_new_tokens=request["output_tokens"], ignore_eos=True, **self._generation
        )
        prompt = openvino.Tensor(np.array([request["token_ids"]], dtype=np.int64))
        request.update(sent=time.perf_counter(), arrivals=[], output=[])
        request["handle"] = self._pipeline.add_request(next(self._request_ids), prompt, config)

    def _receive(self, request: Record) -> bool:
        """Take what the last step produced, and say whether that is all."""
        handle, now = request["handle"], time.perf_counter()
        while handle.can_read():
            for piece in handle.read().values():
                if piece.generated_ids:
                    request["output"] += piece.generated_ids
                    request["arrivals"].append(now)
        return bool(handle.get_status() != openvino_genai.GenerationStatus.RUNNING)

    def _completion(self, request: Record) -> Record:
        if len(request["output"]) != request["output_tokens"]:
            raise SystemExit(f"Asked OpenVINO for {request['output_tokens']} tokens, and got {len(request['output'])}.")
        return {
            "input_tokens": len(request["token_ids"]),
            "output_tokens": request["output_tokens"],
            "text": self._pipeline.get_tokenizer().decode(request["output"]),
            "sent": request["sent"],
            "arrivals": request["arrivals"],
            "ended": request["arrivals"][-1],
        }


if __name__ == "__main__":
    driver = Driver(sys.argv[1], json.loads(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(driver.run(json.loads(line))), flush=True)

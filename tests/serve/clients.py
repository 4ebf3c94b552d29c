"""Short ways to call a server with NVIDIA's own client."""

import json
import queue
import socket
from contextlib import contextmanager

import httpx2
import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

LIBRARIES = {"http": tritonclient.http, "grpc": tritonclient.grpc}


def connect(ports, protocol, **options):
    return LIBRARIES[protocol].InferenceServerClient(f"127.0.0.1:{getattr(ports, protocol)}", **options)


def request(ports, method, path, **options):
    with httpx2.Client(base_url=f"http://127.0.0.1:{ports.http}", verify=False, timeout=120) as client:
        return client.request(method, path, **options)


def generate(ports, model, route="generate", **body):
    return request(ports, "POST", f"/v2/models/{model}/{route}", json=body)


def open_request(ports, route, **body):
    connection, content = socket.create_connection(("127.0.0.1", ports.http)), json.dumps(body)
    head = f"POST /v2/models/llm/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


def events(response):
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n") if event]


def scrape(ports):
    lines = httpx2.get(f"http://127.0.0.1:{ports.metrics}/metrics", verify=False).text.splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}


def tensors(protocol, **values):
    inputs = []
    for name, value in values.items():
        array = np.asarray(value)
        array = array.astype(object) if array.dtype.kind in "SU" else array
        inputs.append(LIBRARIES[protocol].InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


@contextmanager
def grpc_stream(ports, headers=None, **options):
    """The client, and a queue of (result, error) pairs."""
    replies = queue.Queue()
    with connect(ports, "grpc", **options) as client:
        client.start_stream(lambda result, error: replies.put((result, error)), headers=headers)
        try:
            yield client, replies
        finally:
            client.stop_stream(cancel_requests=True)


def until_final(replies):
    """Each reply as a dict of arrays."""
    collected, final = [], False
    while not final:
        result, error = replies.get(timeout=120)
        if error:
            raise error
        response = result.get_response()
        collected.append({output.name: result.as_numpy(output.name) for output in response.outputs})
        final = response.parameters["triton_final_response"].bool_param
    return collected


def stream(ports, model, parameters=None, **values):
    with grpc_stream(ports) as (client, replies):
        client.async_stream_infer(model, tensors("grpc", **values), parameters=parameters)
        return until_final(replies)

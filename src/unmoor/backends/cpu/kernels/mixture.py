"""Routes rows to experts."""

import math

from unmoor.backends.cpu.records import Pointer, Route


def route(op: Route, _task: int, shares: Pointer) -> None:
    experts, routed = op.scores.width, op.routed
    for expert in range(experts):
        routed.size[expert] = 0
    for row in range(op.rows.size[0]):
        scores = op.scores.data + row * op.scores.stride
        peak = scores[0]
        for expert in range(experts):
            peak = max(peak, scores[expert])
        whole = picked = 0.0
        for expert in range(experts):
            shares[expert] = math.exp(scores[expert] - peak)
            whole += shares[expert]
        is_picked = shares + experts
        for expert in range(experts):
            is_picked[expert] = 0
        for _ in range(op.active):
            best = -1
            for expert in range(experts):
                if not is_picked[expert] and (best < 0 or shares[expert] > shares[best]):
                    best = expert
            is_picked[best] = 1
            picked += shares[best]
        for expert in range(experts):
            if is_picked[expert]:
                slot = expert * op.capacity + routed.size[expert]
                routed.numbers[slot] = row
                routed.shares[slot] = shares[expert] / (picked if op.renormalize else whole)
                routed.size[expert] += 1

"""Model Optimizer's simulation of an algorithm. It runs in an environment of its own, without Unmoor."""

import copy
import json
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch

from benchmarks.quantization.judge import Judge, judging_parser, load

ALPHAS = (0.5, 0.8, 1.0)  # NeMo's default, llm-compressor's examples' and Model Optimizer's default
CONFIGS = {
    "fp8": [mtq.FP8_DEFAULT_CFG],
    "fp8_dynamic": [mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG],
    "int8": [mtq.INT8_DEFAULT_CFG],
    "int8_sq": [mtq.INT8_SMOOTHQUANT_CFG | {"algorithm": {"method": "smoothquant", "alpha": a}} for a in ALPHAS],
    "int4_awq": [mtq.INT4_AWQ_CFG],
    "w4a8_awq": [mtq.W4A8_AWQ_BETA_CFG],
}


def with_group(config, group):
    if isinstance(config, list):
        return [with_group(item, group) for item in config]
    if isinstance(config, dict):
        return {key: group if (key, item) == (-1, 128) else with_group(item, group) for key, item in config.items()}
    return copy.copy(config)


def main():
    parser = judging_parser(__doc__, None)
    parser.add_argument("--samples", type=Path, required=True, help="token ids, as JSON")
    parser.add_argument("--group", type=int, required=True)
    parser.add_argument("algorithm", choices=CONFIGS)
    args = parser.parse_args()
    judge, samples = Judge(args.model, args.text, args.windows), json.loads(args.samples.read_text())

    def calibrate(model):
        for sample in samples:
            model(torch.tensor([sample]), logits_to_keep=1)

    for config in CONFIGS[args.algorithm]:
        model = mtq.quantize(load(args.model), with_group(config, args.group), calibrate)
        judge.report(f"Model Optimizer {args.algorithm}, {config['algorithm']}", model)


if __name__ == "__main__":
    main()

"""Makes the folders beside this file: a random Llama, quantized and exported by nvidia-modelopt 0.49.0 on a CPU.

`logits.npy` is what Model Optimizer's simulated model gives for the first eight of the judges' ids.
"""

import copy
from pathlib import Path

import modelopt.torch.quantization as quantization
import numpy as np
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import preprocess_linear_fusion
from modelopt.torch.export.trtllm import export_tensorrt_llm_checkpoint
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

RECIPES = {
    "fp8": quantization.utils.update_quant_cfg_with_kv_cache_quant(
        quantization.FP8_DEFAULT_CFG, quantization.FP8_KV_CFG["quant_cfg"]
    ),
    "fp8_dynamic": quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "int8_sq": quantization.INT8_SMOOTHQUANT_CFG,
    "int4_awq": quantization.INT4_AWQ_CFG,
    "w4a8_awq": quantization.W4A8_AWQ_BETA_CFG,
}
IDS = torch.tensor(np.random.default_rng(0).integers(3, 90, (4, 21)))


def with_small_groups(setting):
    if isinstance(setting, dict):
        return {key: 16 if key == -1 and value == 128 else with_small_groups(value) for key, value in setting.items()}
    return type(setting)(map(with_small_groups, setting)) if isinstance(setting, list | tuple) else setting


def make(layout, name):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, initializer_range=0.15, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    quantization.quantize(model, with_small_groups(copy.deepcopy(RECIPES[name])), lambda model: model(IDS))
    # Each export begins with one of these steps, which change the weights.
    if layout == "modelopt":
        requantize_resmooth_fused_llm_layers(model)
    else:
        preprocess_linear_fusion([getattr(model.model.layers[0].self_attn, f"{kind}_proj") for kind in "qkv"])
    logits, folder = model(IDS[:1, :8]).logits[0].float().numpy(), Path(__file__).parent / f"{layout}-{name}"
    if layout == "trtllm":
        export_tensorrt_llm_checkpoint(model, "llama", torch.bfloat16, folder, inference_tensor_parallel=2)
    else:
        export_hf_checkpoint(model, torch.bfloat16, folder)
    np.save(folder / "logits.npy", logits)


if __name__ == "__main__":
    with torch.no_grad():
        for name in RECIPES:
            for layout in ("modelopt", "trtllm"):
                make(layout, name)

"""A tokenizer of any kind as Hugging Face files."""

import json
from typing import Any

from unmoor.text.tokenizer import Tokenizer


def huggingface_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The content of each file. transformers encodes with them as `tokenizer` does, special tokens included."""
    config: dict[str, Any] = {
        # The classes for single families rebuild parts of tokenizer.json; this one runs it as written.
        # Only beside a qwen2 model does AutoTokenizer overrule the choice.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **tokenizer.named_tokens(),
    }
    if "cls_token" in config and tokenizer.adds_special_tokens:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    files = {"tokenizer.json": tokenizer.to_tokenizers().to_str()}
    if tokenizer.tool_template:
        templates = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
    elif tokenizer.chat_template:
        files["chat_template.jinja"] = tokenizer.chat_template
    files["tokenizer_config.json"] = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
    return {name: text.encode() for name, text in files.items()}

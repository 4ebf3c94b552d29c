"""The models that can be named without saying where they are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """Sources of a GPT-2 vocabulary, which has merges, or of a WordPiece one."""

    tokenizer_name: str  # what NeMo calls it
    vocab: str
    merges: str | None = None
    lower_case: bool = False


@dataclass(frozen=True)
class Entry:
    description: str
    source: str | None  # None for a vocabulary alone
    vocabulary: Vocabulary | None = None
    heads: int | None = None  # for Megatron-LM's first releases, which record neither this nor a vocabulary


def _triton_cli_names() -> dict[str, Entry]:
    rows = {
        "gpt2": ("GPT-2, 124M", "openai-community/gpt2"),
        "opt125m": ("OPT, 125M", "facebook/opt-125m"),
        "mistral-7b": ("Mistral Instruct, 7B", "mistralai/Mistral-7B-Instruct-v0.1"),
        "falcon-7b": ("Falcon, 7B", "tiiuae/falcon-7b"),
        "llama-2-7b": ("Llama 2, 7B (gated)", "meta-llama/Llama-2-7b-hf"),
        "llama-2-7b-chat": ("Llama 2 Chat, 7B (gated)", "meta-llama/Llama-2-7b-chat-hf"),
        "llama-3-8b": ("Llama 3, 8B (gated)", "meta-llama/Meta-Llama-3-8B"),
        "llama-3-8b-instruct": ("Llama 3 Instruct, 8B (gated)", "meta-llama/Meta-Llama-3-8B-Instruct"),
        "llama-3.1-8b": ("Llama 3.1, 8B (gated)", "meta-llama/Meta-Llama-3.1-8B"),
        "llama-3.1-8b-instruct": ("Llama 3.1 Instruct, 8B (gated)", "meta-llama/Meta-Llama-3.1-8B-Instruct"),
    }
    return {name: Entry(description, f"hf:{repository}") for name, (description, repository) in rows.items()}


def _megatron_lm_names() -> dict[str, Entry]:
    rank, gpt2 = "release/mp_rank_00/model_optim_rng.pt", "hf:openai-community/gpt2"
    vocabulary = Vocabulary("gpt2", f"{gpt2}/vocab.json", f"{gpt2}/merges.txt")
    entries = {
        "megatron-gpt-345m": Entry("Megatron GPT, 345M", f"ngc:nvidia/megatron_lm_345m:v0.0/{rank}", vocabulary, 16)
    }
    for case, version in (("uncased", "v0.0"), ("cased", "v0.1_cased")):
        name, lower_case = f"bert-large-{case}", case == "uncased"
        # BERT's base and large models share their vocabularies.
        stock = Vocabulary(name, f"hf:google-bert/bert-base-{case}/vocab.txt", lower_case=lower_case)
        bert = f"ngc:nvidia/megatron_bert_345m:{version}/{rank}"
        entries |= {
            f"megatron-bert-345m-{case}": Entry(f"Megatron BERT, 345M, {case}", bert, stock, 16),
            f"megatron-bert-{case}": Entry(f"BERT's {case} vocabulary", None, stock),
            f"biomegatron-bert-345m-{case}": Entry(
                f"BioMegatron, 345M, {case}",
                f"ngc:nvidia/nemo/biomegatron345m{case}:1/BioMegatron345m{case.capitalize()}.nemo",
                Vocabulary(name, f"ngc:nvidia/biomegatron345m{case}:0/vocab.txt", lower_case=lower_case),
            ),
        }
    return entries


def _nemo_names() -> dict[str, Entry]:
    entries = {}
    for case in ("cased", "uncased"):
        name = f"megatron_bert_345m_{case}"
        entries[name] = Entry(f"Megatron BERT, 345M, {case}", f"ngc:nvidia/nemo/{name}:1/{name}.nemo")
        for size in ("30k", "50k"):
            name, file = f"biomegatron345m_biovocab_{size}_{case}", f"BioMegatron345m-biovocab-{size}-{case}.nemo"
            entries[name] = Entry(f"BioMegatron, 345M, {size} {case} vocabulary", f"ngc:nvidia/nemo/{name}:1/{file}")
    return entries


MEGATRON_LM = _megatron_lm_names()
CATALOG = _triton_cli_names() | MEGATRON_LM | _nemo_names()

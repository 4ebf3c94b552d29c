import codecs
import json
import shutil

import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from tests.text.kinds import (
    AWKWARD,
    BERT_FOLDER,
    GPT2_FOLDER,
    KINDS,
    LLAMA3_FOLDER,
    LOSSLESS,
    SENTENCEPIECE_FILE,
    tiktoken_file,
    tokenizer_of,
)
from unmoor.checkpoint import open_checkpoint
from unmoor.errors import CheckpointError, RequestError
from unmoor.text import loading
from unmoor.text.export import huggingface_files


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def assert_same_as_transformers(ours, folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in AWKWARD:
        token_ids = theirs(text)["input_ids"]
        assert ours.encode(text) == token_ids
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(token_ids).replace(" ⁇ ", "") == theirs.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    assert ours.vocab_size == len(theirs)
    assert ours.eos_id == (theirs.sep_token_id if theirs.eos_token_id is None else theirs.eos_token_id)
    return theirs


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json")))
def test_a_checkpoints_tokenizer_encodes_and_decodes_as_nvidias_does(name):
    record = expected(name)
    supplied = str(CHECKPOINTS / name / record["external_tokenizer"]) if "external_tokenizer" in record else None
    heads = 4 if "not_in_checkpoint" in record else None
    tokenizer = open_checkpoint(str(checkpoint_path(name)), tokenizer=supplied, heads=heads).load_tokenizer()
    causal = record["task"] == "causal-lm"
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (record["vocab_size"], record["eos_id"])
    for case in record["tokenizer_cases"]:
        assert tokenizer.encode(case["text"], add_special_tokens=causal) == case["token_ids"]
    for case in record["cases"]:
        if case.get("text_pair"):
            assert tokenizer.encode_pair(case["text"], case["text_pair"]) == (case["token_ids"], case["token_type_ids"])
        else:
            assert tokenizer.encode(case["text"]) == case["token_ids"]
        if causal:
            assert case["greedy_text"] in [tokenizer.decode(case["greedy_ids"], skip) for skip in (True, False)]


@pytest.mark.parametrize(
    "repository",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"],
)
@pytest.mark.parametrize("left_out", ["nothing", "tokenizer.json"])
def test_published_tokenizers_match_transformers(repository, left_out, tmp_path):
    names = [name for name in loading.HUGGINGFACE_FILES if name != left_out]
    source = snapshot_download(repository, allow_patterns=names)
    shutil.copytree(source, tmp_path, dirs_exist_ok=True, ignore=lambda _, found: set(found) - set(names))
    assert_same_as_transformers(loading.load_tokenizer(tmp_path), tmp_path)


@pytest.mark.parametrize("legacy", [True, False])
def test_a_llama_folder_with_only_the_sentencepiece_model_matches_transformers(legacy, tmp_path):
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": legacy}
    model = (CHECKPOINTS / "megatron-llama-tp2/tokenizer/tokenizer.model").read_bytes()
    ours = loading.load_tokenizer(write(tmp_path, {"tokenizer.model": model, "tokenizer_config.json": config}))
    theirs = assert_same_as_transformers(ours, tmp_path)
    assert ours.encode("a</s>b <s> c") == theirs.encode("a</s>b <s> c")


def test_a_qwen_folder_without_tokenizer_json_matches_transformers(tmp_path):
    shutil.copytree(GPT2_FOLDER, tmp_path, dirs_exist_ok=True)
    added = {"390": {"content": "<extra_id_0>", "special": True}, "391": {"content": "<extra_id_1>", "special": False}}
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}})
    assert_same_as_transformers(loading.load_tokenizer(tmp_path), tmp_path)


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_reads_exported_files_as_the_same_tokenizer(kind, adds, tmp_path):
    ours = tokenizer_of(kind).replace(adds_special_tokens=adds)
    theirs = assert_same_as_transformers(ours, write(tmp_path, huggingface_files(ours)))
    pair = theirs("one", "and two", return_token_type_ids=True)
    assert ours.encode_pair("one", "and two") == (pair["input_ids"], pair["token_type_ids"])
    assert theirs.chat_template == ours.chat_template
    assert loading.load_tokenizer(tmp_path).encode(AWKWARD[3]) == ours.encode(AWKWARD[3])


@pytest.mark.parametrize("kind", LOSSLESS)
def test_decoding_undoes_encoding(kind):
    tokenizer = tokenizer_of(kind)
    text = "naïve  café\n東京 🚀 "
    assert tokenizer.decode([*tokenizer.encode(text), tokenizer.vocab_size + 5]) == text


def test_legacy_special_tokens_follow_the_vocabulary_and_are_found_in_text():
    plain = sentencepiece.SentencePieceProcessor(model_file=str(SENTENCEPIECE_FILE))
    legacy = tokenizer_of("sentencepiece legacy")
    assert legacy.vocab_size == len(plain) + 2
    assert legacy.encode("a<sep>b</s>") == [*plain.encode("a"), len(plain) + 1, *plain.encode("b</s>")]


def test_tiktoken_reserves_its_first_ids_and_is_cut_to_size():
    tokenizer = loading.tiktoken_tokenizer(tiktoken_file(), vocab_size=1256)
    assert tokenizer.encode("the <s>") == [1000 + byte for byte in b"the <s>"]
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (1256, 1, 2)


def test_a_second_template_for_tools_is_read_from_where_transformers_saves_it(tmp_path):
    theirs = AutoTokenizer.from_pretrained(LLAMA3_FOLDER)
    theirs.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    theirs.save_pretrained(tmp_path)
    ours = loading.load_tokenizer(tmp_path)
    assert (ours.chat_template, ours.tool_template) == ("{{ messages }}", "{{ tools }}")


def test_replacing_a_rule_leaves_the_original_alone():
    original = tokenizer_of("huggingface")
    assert [original.bos_id, *original.replace(adds_special_tokens=False).encode("a")] == original.encode("a")


@pytest.mark.parametrize("folder", [GPT2_FOLDER, BERT_FOLDER, LLAMA3_FOLDER])
def test_files_saved_on_windows_give_the_same_ids(folder, tmp_path):
    saved = {path.name: codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") for path in folder.iterdir()}
    clean, windows = loading.load_tokenizer(folder), loading.load_tokenizer(write(tmp_path, saved))
    assert [windows.encode(text) for text in AWKWARD] == [clean.encode(text) for text in AWKWARD]


def test_megatrons_file_names_are_found(tmp_path):
    write(tmp_path, {f"gpt2-{path.name}": path.read_bytes() for path in GPT2_FOLDER.iterdir()})
    assert loading.load_tokenizer(tmp_path).encode(AWKWARD[1]) == tokenizer_of("gpt2").encode(AWKWARD[1])


def test_a_cased_vocabulary_keeps_capitals(tmp_path):
    write(tmp_path, {"vocab.txt": b"[UNK]\n[CLS]\n[SEP]\nparis\nParis\n"})
    assert loading.load_tokenizer(tmp_path).encode("Paris") == [1, 4, 2]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "damaged"), (b'[{"cut', "damaged"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_a_damaged_file_is_named_as_such(name, content, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        loading.load_tokenizer(write(tmp_path, {name: content}))


def test_a_missing_tokenizer_is_named_as_such(tmp_path):
    with pytest.raises(CheckpointError, match="holds no tokenizer"):
        loading.load_tokenizer(tmp_path)
    with pytest.raises(CheckpointError, match="No such file"):
        loading.load_tokenizer(tmp_path / "tokenizer.model")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["a\ud800b", b"bytes", None])
def test_what_is_not_text_is_refused(kind, text):
    with pytest.raises(RequestError):
        tokenizer_of(kind).encode(text)


def test_a_text_that_tiktoken_cannot_split_is_refused():
    with pytest.raises(RequestError, match="too long a run"):
        tokenizer_of("tiktoken").encode(" " * 2_000_000 + "x")


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3", "mistral", "mixtral", "nemotron", "gemma"])
@pytest.mark.parametrize("kind", ["sentencepiece", "huggingface"])
def test_exported_files_hold_beside_any_models_config(kind, model_type, tmp_path):
    files = {**huggingface_files(tokenizer_of(kind)), "config.json": {"model_type": model_type}}
    assert_same_as_transformers(tokenizer_of(kind), write(tmp_path, files))

import json

import huggingface_hub
import pyarrow
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from pyarrow import parquet

from tests.text.kinds import tokenizer_of
from unmoor.errors import UnmoorError
from unmoor.quantize.documents import MOST_BYTES, read_documents
from unmoor.quantize.samples import cut_samples
from unmoor.quantize.settings import Recipe

TEXTS = ["The first text.", "Der zweite\u2028Text, übrigens."]
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]


def lines(records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", "One\nTwo", ["One\nTwo"]),
        ("a.json", json.dumps(TEXTS, indent=1), TEXTS),
        ("a.json", json.dumps([{"text": text} for text in TEXTS]), TEXTS),
        ("a.json", lines({"text": text} for text in TEXTS), TEXTS),
        ("a.json", json.dumps(CHAT), [CHAT]),
        ("a.JSONL", lines([{"messages": CHAT}, {"text": " "}, {"text": TEXTS[0]}]) + "\n\n", [CHAT, TEXTS[0]]),
        ("a.jsonl", lines([{"text": None, "messages": CHAT}, {"text": None}, {"Text ": "One"}]), [CHAT, "One"]),
    ],
)
def test_files_are_read_however_they_were_saved(name, content, documents, tmp_path):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
        assert read_documents(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.jsonl", "", "holds no text"),
        ("a.json", "[]", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "Line 2 of .* has no text"),
        ("a.jsonl", '{"text": "a"}\n\n{"text"', "Line 3 of .* is not JSON"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "not JSON.* line 4"),
        ("a.parquet", "text", "cannot be read as Parquet"),
    ],
)
def test_unusable_files_are_refused(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UnmoorError, match=message):
        read_documents(tmp_path / name)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(UnmoorError, match="over 200 MB"):
        read_documents(tmp_path / "a.txt")


def test_hub_data_sets_are_fetched_by_name(tmp_path, monkeypatch):
    parquet.write_table(pyarrow.table({"id": [1, 2], "article": TEXTS}), tmp_path / "rows.parquet")
    asked = []

    def download(repository, file, repo_type):
        asked.append(f"{repo_type}:{repository}/{file}")
        if repository == "no/where":
            raise LocalEntryNotFoundError("offline")
        return str(tmp_path / "rows.parquet")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["test.parquet", "data/train-0.parquet"])
    assert read_documents("cnn_dailymail") == read_documents("hf:some/set") == TEXTS
    assert read_documents("wikitext") == ["".join(TEXTS)]
    assert asked[:2] == [
        "dataset:abisee/cnn_dailymail/3.0.0/train-00000-of-00003.parquet",
        "dataset:some/set/data/train-0.parquet",
    ]
    with pytest.raises(UnmoorError, match="cannot be downloaded"):
        read_documents("hf:no/where")


def test_samples_are_seeded_unpadded_and_apart_from_the_held_out_ones():
    tokenizer = tokenizer_of("gpt2")
    documents = [f"Document {number} says " + "so " * (number % 7) for number in range(300)]
    used, held_out = cut_samples(documents, tokenizer, Recipe(samples=20, sequence_length=200))
    assert len(used) == 20
    assert held_out
    texts = [tokenizer.decode(sample, skip_special_tokens=False) for sample in [*used, *held_out]]
    assert len(set(texts) & set(documents)) == len(texts)
    assert used == cut_samples(documents, tokenizer, Recipe(samples=20, sequence_length=200))[0]
    assert used != cut_samples(documents, tokenizer, Recipe(samples=20, sequence_length=200, seed=1))[0]


def test_a_short_text_still_leaves_some_to_hold_out(caplog):
    tokenizer, text = tokenizer_of("gpt2"), " ".join(map(str, range(30)))
    used, held_out = cut_samples([text], tokenizer, Recipe(sequence_length=16))
    assert max(map(len, used)) == 16
    assert held_out
    assert not any(sample in used for sample in held_out)
    assert "Calibrating on only" in caplog.text
    with pytest.raises(UnmoorError, match="too short"):
        cut_samples(["Two words"], tokenizer, Recipe())


def test_chats_go_through_the_template():
    tokenizer = tokenizer_of("gpt2").replace(chat_template="{% for m in messages %}[{{ m.content }}]{% endfor %}")
    used, _ = cut_samples([CHAT, CHAT], tokenizer, Recipe())
    assert tokenizer.decode(used[0]) == "[Hello][Good day]"
    with pytest.raises(UnmoorError, match="Give it plain text"):
        cut_samples([CHAT, CHAT], tokenizer_of("gpt2"), Recipe())

"""One small tokenizer of each kind."""

import base64
import io
import json
from functools import cache

import sentencepiece

from tests.fixtures import CHECKPOINTS
from unmoor.text import loading
from unmoor.text.byte_level import bytes_of

GPT2_FOLDER = CHECKPOINTS / "megatron-gpt-v3/tokenizer"
BERT_FOLDER = CHECKPOINTS / "megatron-bert-345m-style/tokenizer"
LLAMA3_FOLDER = CHECKPOINTS / "nemo2-llama3/model/context/nemo_tokenizer"
SENTENCEPIECE_FILE = CHECKPOINTS / "nemo2-nemotron-tp2-optim/model/context/tokenizer.model"
AWKWARD = [
    "",
    "Hello, World!",
    "  two  spaces\tand\na newline ",
    "naïve café 東京 🙂",
    "it's 1234.5%",
    "a<extra_id_0>b <extra_id_1> c",
    "the object of the class " * 60,
]


def tiktoken_file():
    pieces = [bytes_of(piece) for piece in json.loads((GPT2_FOLDER / "vocab.json").read_bytes())]
    tokens = [bytes([byte]) for byte in range(256)] + [piece for piece in pieces if 1 < len(piece) < 13]
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    return json.dumps(entries).encode()


def unigram_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(json.__doc__.splitlines()), model_writer=model, vocab_size=200, minloglevel=2
    )
    return model.getvalue()


_MAKERS = {
    "huggingface": lambda: loading.load_tokenizer(LLAMA3_FOLDER),
    "huggingface llama": lambda: loading.huggingface_tokenizer(
        {"tokenizer.model": SENTENCEPIECE_FILE.read_bytes(), "config.json": b'{"model_type": "llama"}'}
    ),
    "gpt2": lambda: loading.load_tokenizer(GPT2_FOLDER),
    "sentencepiece": lambda: loading.load_tokenizer(SENTENCEPIECE_FILE),
    "sentencepiece legacy": lambda: loading.sentencepiece_tokenizer(
        SENTENCEPIECE_FILE.read_bytes(), {"cls_token": "<cls>", "sep_token": "<sep>", "eos_token": "</s>"}
    ),
    "tiktoken": lambda: loading.tiktoken_tokenizer(tiktoken_file()),
    "unigram": lambda: loading.sentencepiece_tokenizer(unigram_model()),
    "wordpiece": lambda: loading.load_tokenizer(BERT_FOLDER),
}
KINDS = list(_MAKERS)
LOSSLESS = KINDS[:-2]


@cache
def tokenizer_of(kind):
    return _MAKERS[kind]()

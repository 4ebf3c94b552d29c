"""SentencePiece models, with the special tokens that NeMo's legacy mode puts after their vocabulary."""

from collections.abc import Mapping, Sequence

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from unmoor.errors import CheckpointError
from unmoor.text.bare import BareTokenizer, any_of, merges_of
from unmoor.text.tokenizer import REPLACE_EACH_BYTE

SPACE = "▁"


class SentencePieceTokenizer(BareTokenizer):
    kind = "SentencePiece"
    decoding_errors = REPLACE_EACH_BYTE

    def __init__(self, model: bytes, special_tokens: Mapping[str, str] | Sequence[str] = ()) -> None:
        processor = self._processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(model)
        size = processor.get_piece_size()
        named = special_tokens if isinstance(special_tokens, Mapping) else {}
        texts = dict.fromkeys(named.values() or special_tokens)
        new = [text for text in texts if self._piece_id(text) is None]
        self.vocab_size = size + len(new)
        self.drops_first_space = processor.normalize("a").startswith(SPACE)

        control = [token for token in range(size) if processor.is_control(token) or processor.is_unknown(token)]
        specials = {processor.id_to_piece(token): token for token in control}
        specials |= {text: token for token, text in enumerate(new, size)}
        specials |= {text: processor.piece_to_id(text) for text in texts if text not in specials}
        own = {f"{role}_token": getattr(processor, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
        roles = {role: token for role, token in own.items() if token >= 0}
        super().__init__(specials, roles | {role: specials[text] for role, text in named.items()}, matched=new)
        self.special_ids -= {processor.unk_id()}  # SentencePiece marks the gap in the text

    def token_id(self, piece: str) -> int | None:
        return self._specials.get(piece, self._piece_id(piece))

    def _piece_id(self, piece: str) -> int | None:
        token: int = self._processor.piece_to_id(piece)
        return token if self._processor.id_to_piece(token) == piece else None

    def _encode_plain(self, text: str) -> list[int]:
        return list(self._processor.encode(text))

    def _piece(self, token_id: int) -> str:
        return self._special_texts.get(token_id) or str(self._processor.id_to_piece(token_id))

    def _spell(self, token_id: int) -> bytes:
        piece = self._piece(token_id)
        if token_id in self.special_ids:
            return piece.encode()
        if self._processor.is_unknown(token_id):
            return str(self._processor.decode([token_id])).encode()
        return bytes.fromhex(piece[3:5]) if self._processor.is_byte(token_id) else piece.replace(SPACE, " ").encode()

    def _convert(self) -> tokenizers.Tokenizer:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        proto = ModelProto.FromString(self._processor.serialized_model_proto())
        trainer, rules = proto.trainer_spec, proto.normalizer_spec
        if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
            raise CheckpointError(
                "Hugging Face's tokenizers have no equal of a SentencePiece model of words or characters, "
                "or of one that ends its pieces with a space. Supply another with --tokenizer."
            )
        whole = [entry.piece for entry in proto.pieces if entry.type == entry.USER_DEFINED]
        model: models.Model
        if trainer.model_type == trainer.UNIGRAM:
            scores = [(entry.piece, entry.score) for entry in proto.pieces]
            model = models.Unigram(scores, self._processor.unk_id(), trainer.byte_fallback)
        else:
            vocabulary = {entry.piece: token for token, entry in enumerate(proto.pieces)}
            ranked = sorted((entry for entry in proto.pieces if entry.type == entry.NORMAL), key=lambda e: -e.score)
            model = models.BPE(
                vocabulary,
                merges_of((entry.piece for entry in ranked), vocabulary),
                unk_token=self._processor.id_to_piece(self._processor.unk_id()),
                fuse_unk=True,
                byte_fallback=trainer.byte_fallback,
                ignore_merges=bool(whole),
            )
        converted = tokenizers.Tokenizer(model)

        steps: list[normalizers.Normalizer] = []
        if rules.precompiled_charsmap:
            steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
        if rules.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        if rules.add_dummy_prefix:
            steps.append(normalizers.Prepend(SPACE))
        converted.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
        if whole:
            # As added tokens these would each be followed by a space that SentencePiece does not put there.
            converted.pre_tokenizer = pre_tokenizers.Split(Regex(any_of(whole)), "isolated")
        first_space = [decoders.Strip(" ", left=1)] if rules.add_dummy_prefix else []
        converted.decoder = decoders.Sequence(
            [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *first_space]
        )
        return converted

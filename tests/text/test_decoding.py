import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.text.kinds import KINDS, LOSSLESS, tokenizer_of
from unmoor.text.decoding import TextStream

ALPHABET = "ab e東🚀\n"


def pieces(tokenizer, token_ids, prompt_ids=(), **options):
    stream = TextStream(tokenizer, prompt_ids, **options)
    return [*map(stream.push, token_ids), stream.finish()]


def cut_at_first_stop(text, stops, include_stop):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if include_stop else end - max(map(len, ending))]
    return text


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), skip=st.booleans(), include_stop=st.booleans())
def test_any_tokens_stream_to_the_unstreamed_text(kind, data, skip, include_stop):
    tokenizer = tokenizer_of(kind)
    token_ids = data.draw(st.lists(st.integers(0, tokenizer.vocab_size + 2), max_size=20))
    text = tokenizer.decode(token_ids, skip)
    spans = data.draw(st.lists(st.tuples(st.integers(0, len(text)), st.integers(1, 6)), max_size=3))
    stops = [text[start : start + size] or "?" for start, size in spans]
    streamed = pieces(tokenizer, token_ids, stop=stops, include_stop=include_stop, skip_special_tokens=skip)
    assert "".join(streamed) == cut_at_first_stop(text, stops, include_stop)


@pytest.mark.parametrize("kind", ["gpt2", "tiktoken"])
@given(st.lists(st.text(ALPHABET, max_size=5)), st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=4))
def test_where_tokens_begin_does_not_change_the_text(kind, chunks, stops):
    tokenizer = tokenizer_of(kind)
    token_ids = [token for chunk in chunks for token in tokenizer.encode(chunk)]
    assert "".join(pieces(tokenizer, token_ids, stop=stops)) == cut_at_first_stop("".join(chunks), stops, False)


@pytest.mark.parametrize("kind", LOSSLESS)
def test_a_character_split_over_tokens_comes_out_whole(kind):
    tokenizer = tokenizer_of(kind)
    assert list(filter(None, pieces(tokenizer, tokenizer.encode("東京 🚀")))) == list("東京 🚀")


@pytest.mark.parametrize("kind", ["sentencepiece", "huggingface llama"])
def test_a_leading_space_is_kept_after_a_prompt(kind):
    tokenizer = tokenizer_of(kind)
    words = tokenizer.encode("the end", add_special_tokens=False)
    assert "".join(pieces(tokenizer, words, tokenizer.encode("This is"))) == " the end"
    assert "".join(pieces(tokenizer, words, [tokenizer.bos_id])) == "the end"


def test_only_what_may_become_a_stop_string_is_held_back():
    tokenizer = tokenizer_of("gpt2")
    token_ids = [tokenizer.token_id(character) for character in "xENxEN"]
    assert pieces(tokenizer, token_ids, stop=["END"]) == ["x", "", "", "ENx", "", "", "EN"]


def test_a_stop_string_that_came_too_early_does_not_count_later():
    tokenizer = tokenizer_of("gpt2")
    stream = TextStream(tokenizer, stop=["b", "abcd"])
    text = "".join(stream.push(tokenizer.token_id(character), may_stop=character != "b") for character in "abcx")
    assert (text, stream.stopped) == ("abcx", False)

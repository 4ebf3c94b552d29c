import pytest
from hypothesis import given
from hypothesis import strategies as st

from unmoor.engine.drafting import MAX_DRAFT, Drafter, trim_to_spare_rows

PASSAGE = list(range(100, 160))


def drafter_after(prompt, answer):
    drafter = Drafter(tokens := list(prompt))
    for token in answer:
        tokens.append(token)
        drafter.advance()
    return drafter


@pytest.mark.parametrize(
    ("written", "resumes_at"),
    [([1], 21), ([1, 2], 21), ([PASSAGE[22]], 23), ([1, PASSAGE[20]], 21), ([1, 2, PASSAGE[23]], 24)],
    ids=["one for one", "two for one", "a cut", "an insertion", "two for three"],
)
def test_a_copy_is_taken_up_right_after_an_edit(written, resumes_at):
    drafter = drafter_after(PASSAGE, PASSAGE[:20] + written)
    assert drafter.draft(3, 1) == PASSAGE[resumes_at : resumes_at + 3]


def test_a_replacement_is_expected_until_the_model_drops_it():
    passage = [7 if index % 10 == 9 else token for index, token in enumerate(PASSAGE)]
    renamed = [8 if token == 7 else token for token in passage]
    assert drafter_after(passage, renamed[:17]).draft(5, 1) == renamed[17:22]
    assert drafter_after(passage, renamed[:17] + passage[17:27]).draft(5, 1) == passage[27:32]


def test_a_passage_that_is_left_for_good_is_no_longer_followed():
    assert not drafter_after(PASSAGE, PASSAGE[:20] + list(range(1, 9))).draft(MAX_DRAFT, 1)


@pytest.mark.parametrize(
    ("sequences", "drafting", "kept"), [(1, 1, 15), (4, 1, 12), (16, 1, 0), (21, 2, 3), (16, 8, 120)]
)
def test_a_few_sequences_draft_only_in_spare_rows(sequences, drafting, kept):
    drafts = [PASSAGE[: MAX_DRAFT * (index < drafting)] for index in range(sequences)]
    trim_to_spare_rows(drafts)
    assert sum(map(len, drafts)) == kept


few_tokens = st.lists(st.integers(0, 3), min_size=1, max_size=40)


@given(few_tokens, few_tokens, few_tokens, st.integers(0, 20))
def test_a_draft_is_bounded_and_made_of_tokens_seen(prompt, edit, rest, most):
    answer = prompt + edit + prompt[1:] + rest
    draft = drafter_after(prompt, answer).draft(most, 1)
    assert len(draft) <= min(most, MAX_DRAFT) and set(draft) <= set(answer)

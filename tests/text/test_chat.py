import pytest
from transformers import AutoTokenizer

from tests.text.kinds import LLAMA3_FOLDER, tokenizer_of
from unmoor.errors import RequestError
from unmoor.text import sandbox
from unmoor.text.chat import chat_text, render_chat

MESSAGES = [{"role": "user", "content": "Où <b>est</b> 東京?"}, {"role": "assistant", "content": "It is "}]
TOOLS = [{"type": "function", "function": {"name": "où", "description": "<a> & 'b'", "parameters": {}}}]
BUSY_TEMPLATE = """{{ bos_token }}{{ strftime_now("%Y") }} {{ mood }}
{% for tool in tools or [] %}
    {{ tool | tojson }} {{ tool | tojson(indent=2) }}
{% endfor %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% generation %}[{{ message.content }}]{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}Reply:{% endif %}
"""


@pytest.mark.parametrize("template", [None, BUSY_TEMPLATE])
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(("reply", "go_on"), [(True, False), (False, False), (False, True)])
def test_a_chat_gives_transformers_ids_with_one_bos(template, tools, reply, go_on):
    tokenizer = tokenizer_of("huggingface")
    options = {"tools": tools, "add_generation_prompt": reply, "continue_final_message": go_on}
    ours = render_chat(tokenizer, MESSAGES, template=template, variables={"mood": "calm"}, **options)
    judge = AutoTokenizer.from_pretrained(LLAMA3_FOLDER)
    assert ours == judge.apply_chat_template(MESSAGES, chat_template=template, mood="calm", **options)["input_ids"]
    assert ours.count(tokenizer.bos_id) == 1


@pytest.mark.parametrize("kind", ["sentencepiece", "tiktoken"])
def test_a_supplied_template_can_write_special_tokens_for_any_tokenizer(kind):
    tokenizer = tokenizer_of(kind).replace(chat_template="{{ bos_token }}hi{{ eos_token }}")
    assert render_chat(tokenizer, MESSAGES) == [tokenizer.bos_id, *tokenizer.encode("hi"), tokenizer.eos_id]


@pytest.mark.parametrize(
    ("template", "messages", "reason"),
    [
        (None, MESSAGES, "no chat template.*--chat-template"),
        ("{{ raise_exception('Roles must alternate') }}", MESSAGES, "Roles must alternate"),
        ("{% if %}", MESSAGES, "line 1"),
        ("{{ messages.__class__.__mro__ }}", MESSAGES, "unsafe"),
        ("{{ messages.pop() }}", MESSAGES, "unsafe"),
        ("{{ messages[0].content + 1 }}", MESSAGES, "refused"),
        ("x", [], "at least one message"),
        ("x", ["hello"], "role"),
    ],
)
def test_a_chat_that_cannot_be_rendered_says_why(template, messages, reason):
    with pytest.raises(RequestError, match=reason):
        chat_text(tokenizer_of("gpt2"), messages, template=template)


DOUBLING = "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s OP n.s %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for"),
        ("{% macro f(n) %}{{ (f(n - 1) ~ f(n - 1)) if n }}{% endmacro %}{{ f(60) }}", "ran for"),
        ("{% for a in range(99) %}" + "text" * 9 + "{% endfor %}", "characters"),
        ("{{ ('a' * 10 ** 12) | length }}", "characters"),
        (DOUBLING.replace("OP", "~"), "characters"),
        (DOUBLING.replace("OP", "+"), "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
    ],
)
def test_a_template_has_limited_time_and_output(template, reason, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1000)
    with pytest.raises(RequestError, match=reason):
        chat_text(tokenizer_of("huggingface"), MESSAGES, template=template)

import json
from functools import partial

import pydantic
import pytest

from tests.serve.openai.serving import TOKENIZER, Puppet, serving, tiny_model

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "東京"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time", "description": "Tells the time."}},
]
CALLS = [("weather", '{"city": "東京"}'), ("time", "{}")]
HERMES_REPLY = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in CALLS
)


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, model="tiny", messages=HELLO, max_tokens=10, seed=1)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """One choice, either as it was sent or as the openai package puts it together from a stream."""

    def ask(**fields):
        fields = {"model": "puppet", "messages": HELLO, **fields}
        if request.param == "whole":
            return client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    return ask


def prompt_of(chat, **fields):
    extra = {"return_token_ids": True, **fields}
    return TOKENIZER.decode(chat(extra_body=extra).choices[0].prompt_token_ids, skip_special_tokens=False)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def test_a_chat_continues_its_template(models, chat):
    expected = models["tiny"].chat(HELLO, max_tokens=10, seed=1, n=2)
    reply = chat(n=2, max_tokens=99, max_completion_tokens=10, user="someone", store=False)
    assert [choice.message.content for choice in reply.choices] == [output.text for output in expected]
    assert [(choice.message.role, choice.finish_reason) for choice in reply.choices] == [("assistant", "length")] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(expected[0].prompt_token_ids), 20)

    *chunks, last = chat(n=2, stream=True, stream_options={"include_usage": True})
    for output in expected:
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices[0].index == output.index]
        assert "".join(delta.content for delta in deltas) == output.text
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert last.usage.total_tokens == reply.usage.total_tokens


def test_a_chat_with_no_limit_runs_to_its_end(puppet, ask):
    puppet.say("東京 🚀 " * 20)
    choice = ask()
    assert (choice.message.content, choice.finish_reason) == ("東京 🚀 " * 20, "stop")


def test_messages_and_options_reach_the_template(chat):
    start = TOKENIZER.named_tokens()["bos_token"]
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    assert prompt_of(chat, messages=messages) == start + "system: Be brief\nuser: One\nTwo\nassistant:"
    assert prompt_of(chat, chat_template_kwargs={"speaker": "owl"}) == start + "user: Hello\nowl:"
    assert prompt_of(chat, add_generation_prompt=False) == start + "user: Hello\n"
    assert prompt_of(chat, continue_final_message=True) == start + "user: Hello"


def test_logprobs_spell_the_reply_byte_by_byte(puppet, ask):
    puppet.say("é!")
    *scores, end = ask(logprobs=True, top_logprobs=2).logprobs.content
    assert bytes(byte for score in scores for byte in score.bytes) == "é!".encode()
    assert end.token == TOKENIZER.named_tokens()["eos_token"]
    for score in scores:
        assert score.top_logprobs[0].token == score.token
        assert [top.logprob for top in score.top_logprobs] == pytest.approx([0, -50], abs=1e-4)


def test_the_client_parses_a_reply_into_its_own_class(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_calls_are_told_from_content(puppet, ask):
    puppet.say("One <moment>." + HERMES_REPLY, pause=0.001)
    choice = ask(tools=TOOLS)
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("One <moment>.", CALLS, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    puppet.say("No need <tool")
    choice = ask(tools=TOOLS)
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("No need <tool", [], "stop")


def allowed(mode, name):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name)]}}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("wish", "fields", "names"),
    [
        (HERMES_REPLY, {"tool_choice": "none"}, []),
        (HERMES_REPLY, {"parallel_tool_calls": False}, ["weather"]),
        ("I refuse.", {"tool_choice": "required", "tools": TOOLS[:1]}, ["weather"]),
        (HERMES_REPLY, {"tool_choice": named("time")}, ["time"]),
        ("I refuse.", {"tool_choice": allowed("required", "time")}, ["time"]),
        ("I refuse.", {"tool_choice": allowed("auto", "time")}, []),
    ],
)
def test_tool_choice_overrules_the_model(puppet, ask, wish, fields, names):
    puppet.say(wish)
    choice = ask(**{"tools": TOOLS, "temperature": 0, **fields})
    assert [name for name, _ in calls_of(choice)] == names
    assert choice.finish_reason == ("tool_calls" if names else "stop")
    assert "<tool_call>" not in (choice.message.content or "")
    for name, arguments in calls_of(choice):
        assert json.loads(arguments) in ([{}] if name == "time" else [{"city": "Oslo"}, {"city": "東京"}])


def test_a_call_that_is_cut_short_does_not_pass_for_whole(puppet, chat):
    puppet.say(HERMES_REPLY)
    [choice] = chat(model="puppet", tools=TOOLS, max_tokens=None, stop=["東"]).choices
    assert (calls_of(choice), choice.finish_reason) == ([("weather", '{"city": "')], "stop")


def test_a_template_that_ignores_tools_still_sees_them(chat):
    prompt = prompt_of(chat, tools=TOOLS)
    assert "Tells the time." in prompt and "<tool_call>" in prompt


def test_a_template_s_own_format_is_used_and_a_reply_can_be_sent_back():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls is defined %}[TOOL_CALLS] ["
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{{ call.id | length }}{% endfor %}"
        "{% else %}{{ m.tool_call_id is defined }}{{ m.content }}{% endif %}{% endfor %}"
    )
    puppet, call = Puppet(), '{"name": "weather", "arguments": {"city": "Oslo"}}'
    puppet.say(f"[TOOL_CALLS] [{call}]")
    with serving({"mistral": tiny_model(puppet, template)}) as client:
        chat = partial(client.chat.completions.create, model="mistral", tools=TOOLS)
        message = chat(messages=HELLO).choices[0].message
        assert message.content is None
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
        prompt = prompt_of(partial(chat, messages=[*HELLO, message.model_dump(), result]))
    assert prompt == f"{json.dumps(TOOLS, ensure_ascii=False)}FalseHello[TOOL_CALLS] [{call}9Truerain"

import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unmoor
from tests.cli.processes import UNMOOR
from tests.engine.scripted import TOKENIZER, ScriptedBackend, reciting
from tests.fixtures import checkpoint_path, expected
from unmoor.cli.assignments import parse_assignments
from unmoor.cli.main import run
from unmoor.nemo import llm

PATH, CASES = str(checkpoint_path("nemo2-llama3")), expected("nemo2-llama3")["cases"]
GREEDY = ["--temperature", "0", "--max-tokens", "16", "--dtype", "float32"]
TEXTS = "".join(case["greedy_text"] + "\n" for case in CASES)


def test_generate_prints_just_the_continuations_in_order(capsys):
    run(["generate", PATH, "--prompt", CASES[0]["text"], "--prompt", CASES[1]["text"], *GREEDY])
    assert capsys.readouterr().out == TEXTS


def test_json_has_a_line_for_each_answer(capsys):
    run(["generate", PATH, "-p", CASES[0]["text"], "-p", CASES[1]["text"], "-n2", "--json", "--logprobs", "1", *GREEDY])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    wanted = [(case["text"], case["greedy_ids"], "length", 16) for case in CASES for _ in range(2)]
    assert [(a["prompt"], a["token_ids"], a["finish_reason"], len(a["logprobs"])) for a in lines] == wanted


@pytest.mark.parametrize(
    ("name", "spell"), [("mes données.txt", "{} ".format), ("A.JSONL", '{{"prompt": "{}"}}'.format)]
)
def test_a_prompts_file_may_have_a_bom_crlf_and_blank_lines(tmp_path, capsys, name, spell):
    (tmp_path / name).write_bytes("\r\n \r\n".join(spell(case["text"]) for case in CASES).encode("utf-8-sig"))
    run(["generate", PATH, "--prompts-file", str(tmp_path / name), *GREEDY])
    assert capsys.readouterr().out == TEXTS


def test_a_json_array_is_not_taken_for_lines_of_text(tmp_path):
    (tmp_path / "prompts.json").write_text('["a", "b"]')
    with pytest.raises(unmoor.UnmoorError, match=r"Line 1 .* must be an object"):
        run(["generate", PATH, "--prompts-file", str(tmp_path / "prompts.json")])


def test_a_schema_file_shapes_the_answer(tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}')
    run(["generate", PATH, "-p", "Well?", "--json-schema", str(tmp_path / "schema.json")])
    assert json.loads(capsys.readouterr().out) in ("yes", "no")


def test_chat_keeps_the_conversation_until_it_is_cleared(monkeypatch, capsys):
    prompts = []

    def script(history):
        text = TOKENIZER.decode(history)
        prompts.extend([text] * text.endswith(">"))
        return reciting("ok", after=len(TOKENIZER.encode(text[: text.rindex(">") + 1])))(history)

    tokenizer = TOKENIZER.replace(chat_template="{% for m in messages %}{{ m.role[0] }}={{ m.content }};{% endfor %}>")
    monkeypatch.setattr("unmoor.api.load", lambda *_, **__: unmoor.Model(ScriptedBackend(script), tokenizer))
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffone\r\n\ntwo\n/clear\nthree\n/exit\nfour\n"))
    run(["chat", "any", "--system", "S"])
    run(["generate", "any", "--chat", "-p", "five"])
    assert capsys.readouterr().out == "ok\n" * 4
    assert prompts == ["s=S;u=one;>", "s=S;u=one;a=ok;u=two;>", "s=S;u=three;>", "u=five;>"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", PATH], "no prompt"),
        (["generate", PATH, "--prompts-file", "missing.txt"], "missing.txt cannot be read"),
        (["generate", "missing", "-p", "a", "--top-p", "2"], "top_p takes"),
        (["generate", PATH, "-p", "a", "--system", "b"], "--chat"),
        (["generate", PATH, "-p", "a", "--device", "cuda:99"], "cuda"),
        (["chat", str(checkpoint_path("nemo1-gpt2b-style"))], "--chat-template"),
        (["llm", "generate", "prompts=a"], "path=... is required"),
        (["llm", "generate", "path=a", "path=b"], "twice"),
        (["llm", "generate", "path"], "key=value"),
        (["llm", "generate", "inference_params.topk=1"], "Did you mean inference_params.top_k"),
        (["llm", "generate", "add_BOS=maybe"], "true or false"),
        (["llm", "generate", "prompts=[[a]]"], "a list like"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(unmoor.UnmoorError, match=message):
        run(arguments)


@pytest.mark.parametrize("fault", ["missing", "damaged", "architecture", "long"])
def test_a_failure_is_one_message_and_a_nonzero_exit(tmp_path, fault):
    source, prompt = tmp_path / "model.nemo", "a"
    if fault == "damaged":
        shutil.copy(checkpoint_path("nemo1-gpt2b-style"), source)
        with source.open("r+b") as file:
            file.truncate(source.stat().st_size // 2)
    elif fault == "architecture":
        (source := tmp_path).joinpath("config.json").write_text('{"model_type": "mamba"}')
    elif fault == "long":
        source, prompt = PATH, "a b " * 1000
    done = subprocess.run([*UNMOOR, "generate", source, "-p", prompt], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    [message] = [line for line in done.stderr.splitlines() if "ompil" not in line]
    assert {"missing": "model.nemo", "damaged": "truncated", "architecture": "mamba", "long": "context"}[
        fault
    ] in message


def test_the_version_and_help_load_nothing_heavy():
    script = """
import sys
from unmoor.cli.main import run
run(["--version"]), run(["generate", "--help"])
sys.exit(" ".join(sys.modules.keys() & {"numpy", "numba", "grpc", "huggingface_hub", "tokenizers"}) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.startswith(f"unmoor {version('unmoor')}\n")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_and_flags():
    script = """
    source <(unmoor --show-completion; :)
    function=$(complete -p unmoor | grep -o '_unmoor[a-z_]*')
    COMP_WORDS=(unmoor con) COMP_CWORD=1; $function unmoor; echo "${COMPREPLY[@]}"
    COMP_WORDS=(unmoor generate x --quantize int) COMP_CWORD=4; $function unmoor; echo "${COMPREPLY[@]}"
    """
    environment = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("convert config\nint8 int4\n", "")


def test_llm_generate_takes_nemos_keys(capsys):
    keys = ["trainer.devices=2", "trainer.strategy.tensor_model_parallel_size=2", "params_dtype=torch.float32"]
    keys += ["inference_params.top_k=1", "inference_params.num_tokens_to_generate=16", "random_seed=None"]
    run(["llm", "generate", f"path={PATH}", f"prompts={[case['text'] for case in CASES]}", *keys])
    assert capsys.readouterr().out == TEXTS


@given(st.lists(st.text(), max_size=3), st.booleans())
def test_any_prompts_survive_being_written_as_json(prompts, escaped):
    arguments = parse_assignments(llm.generate, ["path=1=2", "prompts=" + json.dumps(prompts, ensure_ascii=escaped)])
    assert arguments == {"path": "1=2", "prompts": prompts}


@given(
    st.sampled_from(["prompts", "random_seed", "trainer.devices", "trainer.plugins.precision", "add_BOS", "tokenizer"]),
    st.text() | st.text("[]{}'\",:&*!?-#\\\n1a ").map("[{}]".format),
)
def test_any_value_is_taken_or_refused_clearly(key, value):
    try:
        assert key.split(".")[0] in parse_assignments(llm.generate, ["path=a", f"{key}={value}"])
    except unmoor.UnmoorError as error:
        assert key.split(".")[-1] in str(error)

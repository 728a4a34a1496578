import json
import os
import pty
import re
import subprocess

import pytest

from edgewise_core.generation.prompts import read_prompts
from edgewise_xpu_gen import Prompt
from edgewise_xpu_gen.ov import runtime
from tiny_models import tiny_tokenizer
from xpu_models import command, edit_json, run_process, save_moonlight_tokenizer

RULE = "-" * 20


@pytest.fixture
def model(converted):
    return converted("llama", 32)


@pytest.fixture
def record(xpu_gen, model):
    return lambda *arguments: json.loads(xpu_gen(model, "--json", *arguments).stdout)


def test_piped_output_is_the_originals(xpu_gen, model, checkpoint):
    tokenizer = tiny_tokenizer()
    messages = [{"role": "user", "content": "What is AI?"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = checkpoint("llama")[1].generate(**inputs, max_new_tokens=32, do_sample=False)
    result = xpu_gen(model)
    first, rest = result.stdout_bytes.decode().split("\n", 1)
    assert re.fullmatch(r"Inference time: [\d.]+ s", first)
    text = tokenizer.decode(output[0])
    assert rest == f"{RULE} Prompt {RULE}\nWhat is AI?\n{RULE} Output {RULE}\n{text}\n"
    assert re.match(r"Device: (cpu|xpu)", result.stderr)


def test_a_terminal_gets_the_text_and_the_figures(model, record):
    text = record("--n-predict", 5)["text"]
    ours, theirs = pty.openpty()
    subprocess.run(command("xpu_gen", "-m", model, "--n-predict", 5), stdout=theirs, check=True)
    shown = os.read(ours, 4096).decode()
    assert shown.startswith(re.sub("[\x00-\x1f\x7f]", "", text))
    for label in "Load time", "Time to first token", "Prefill", "Decode", "Peak memory":
        assert re.search(rf"{label}: +\d", shown)


def test_json(record, engine_name):
    got = record("--n-predict", 7, "--ignore-eos", "--device", "CPU", "--engine", engine_name)
    assert (len(got["tokens"]), got["finish_reason"]) == (7, "length")
    assert (got["engine"], got["device"]) == (engine_name, "cpu")
    assert got["text"] == tiny_tokenizer().decode(got["tokens"], skip_special_tokens=True)
    first = got["first_token_seconds"]
    assert got["prefill_tokens_per_s"] == pytest.approx(got["prompt_token_count"] / first)
    assert got["decode_tokens_per_s"] == pytest.approx(6 / (got["seconds"] - first))


def test_short_budgets_have_no_made_up_rates(record):
    assert record("--n-predict", 1)["decode_tokens_per_s"] is None
    nothing = record("--n-predict", 0)
    assert (nothing["tokens"], nothing["prefill_tokens_per_s"]) == ([], None)


def test_stop_strings(record):
    text = record()["text"]
    stop = re.search("[a-z]{2}", text[3:])[0]
    got = record("--stop", stop, "--stop", "never")
    assert (got["text"], got["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_end_tokens(xpu_gen, copy_of):
    folder = copy_of("llama")

    def run(*arguments):
        return json.loads(xpu_gen(folder, "--json", "--n-predict", 8, *arguments).stdout)

    tokens = run()["tokens"]
    edit_json(folder / "generation_config.json", eos_token_id=[2, tokens[3]])
    got = run()
    assert (got["tokens"], got["finish_reason"]) == (tokens[: tokens.index(tokens[3]) + 1], "eos")
    assert run("--ignore-eos")["tokens"] == tokens


def test_sampling(record):
    def tokens(*arguments):
        return record(*arguments)["tokens"]

    sampled = tokens("--temperature", 1, "--top-p", 0.9, "--seed", 1)
    assert sampled == tokens("--top-p", 0.9, "--seed", 1)
    assert sampled != tokens("--top-p", 0.9, "--seed", 2)
    assert sampled != tokens() == tokens("--temperature", 2, "--top-k", 1)


def output_of(result):
    return result.stdout.partition(f"Output {RULE}\n")[2]


def test_system_and_raw(xpu_gen, model):
    system = output_of(xpu_gen(model, "--system", "Be brief.", "--n-predict", 0))
    assert system.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")
    assert output_of(xpu_gen(model, "--raw", "--prompt", "é猫", "--n-predict", 0)) == "é猫\n"


def test_moonlights_chat_format_without_its_code(xpu_gen, copy_of):
    folder = copy_of("moonlight")
    save_moonlight_tokenizer(folder)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    for name in "modeling.py", "tokenization_moonshot.py":
        (folder / name).write_text("raise SystemExit('remote code ran')")
    form = (
        "<|im_system|>system<|im_middle|>{}<|im_end|><|im_user|>user<|im_middle|>What is AI?"
        "<|im_end|><|im_assistant|>assistant<|im_middle|>"
    )
    default = "You are a helpful assistant provided by Moonshot-AI."
    assert output_of(xpu_gen(folder)).startswith(form.format(default))
    assert output_of(xpu_gen(folder, "--system", "Hm.")).startswith(form.format("Hm."))


def test_a_budget_past_the_context_is_cut_aloud(xpu_gen, model):
    result = xpu_gen(model, "--raw", "--prompt", "z" * 1020, "--json", "--ignore-eos")
    assert len(json.loads(result.stdout)["tokens"]) == 5  # the last is never fed
    assert "room for only 5" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--prompt", "z" * 1100], 2, "context of 1024"),
        (["--raw", "--prompt", ""], 2, "no tokens"),
        (["--raw", "--system", "x"], 2, "--raw"),
        (["--prompt", "\udcff"], 2, "Unicode"),
        (["--prompt", "x", "--prompts-file", "-"], 2, "either"),
        (["--stop", ""], 2, "empty"),
        (["--top-p", 0], 2, "top_p"),
        (["--temperature", "nan"], 2, "temperature"),
        (["--bits", 8], 2, "already converted to 32 bits"),
        (["--trust-remote-code"], 2, "Only --engine ipex-llm"),
        (["--engine", "ipex-llm"], 1, "not installed"),
    ],
)
def test_wrong_usage(arguments, code, message, xpu_gen, model):
    result = xpu_gen(model, *arguments, code=code)
    assert message in result.stderr
    assert not result.stdout


def test_wrong_paths(xpu_gen, model, copy_of, tmp_path):
    assert "no folder" in xpu_gen(tmp_path / "absent", code=1).stderr
    assert "no config.json" in xpu_gen(tmp_path, code=1).stderr
    assert "is a file" in xpu_gen(model / "weights.bin", code=1).stderr
    other = copy_of("moonlight")
    edit_json(other / "config.json", vocab_size=100)
    assert "do not belong together" in xpu_gen(other, "--tokenizer", model, code=1).stderr
    folder = copy_of("llama")
    (folder / "chat_template.jinja").unlink()
    assert "Use --raw" in xpu_gen(folder, code=2).stderr
    edit_json(folder / "config.json", bigdl_transformers_low_bit="sym_int4")
    assert "needs --engine ipex-llm" in xpu_gen(folder, code=2).stderr


def test_an_absent_gpu_is_an_error_before_the_model_is_looked_at(xpu_gen, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "intel_gpu", lambda: None)
    assert "no Intel GPU" in xpu_gen(tmp_path / "absent", "--device", "xpu", code=1).stderr


def test_prompts_file(xpu_gen, model, record, tmp_path):
    lines = [
        {"prompt": "One two", "n_predict": 20, "id": 0},
        {"messages": [{"role": "user", "content": "What is AI?"}]},
        {"prompt": "Paris", "system": "Be brief."},
    ]
    file = tmp_path / "prompts.jsonl"
    file.write_text("\n".join(map(json.dumps, lines)))
    result = xpu_gen(model, "--prompts-file", file, "--n-predict", 4, "--batch-size", 2)
    got = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["index"], row.get("id")) for row in got] == [(0, 0), (1, None), (2, None)]
    assert [row["tokens"] for row in got] == [
        record("--prompt", "One two", "--n-predict", 20)["tokens"],
        record("--n-predict", 4)["tokens"],
        record("--prompt", "Paris", "--system", "Be brief.", "--n-predict", 4)["tokens"],
    ]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", b"One\n{two} \xc3\xa9\n"),
        ("a.txt", b"\xef\xbb\xbfOne \r\n\r\n \r\n{two} \xc3\xa9"),
        ("a.txt", b'\n{"prompt": "One"}\n{"prompt": "{two} \\u00e9"}\n'),
        ("a.json", b'[\n  "One",\n  {"prompt": "{two} \xc3\xa9"}\n]'),
        ("a.JSONL", b'\xef\xbb\xbf"One"\r\n\r\n{"prompt": "{two} \xc3\xa9"}\r\n'),
    ],
)
def test_files_as_people_save_them(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert list(read_prompts(tmp_path / name).values()) == [Prompt("One"), Prompt("{two} é")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n \n", "no prompts"),
        ("One".encode("utf-16"), "not UTF-8"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: This is not valid JSON"),
        (b'{"prompt": "a"}\n7', "line 2: Each line must be"),
        (b'{"prompt": "a"} {"prompt": "b"}', "line 1: This line has two"),
        (b"One\r\nCaf\xe9", "line 2: This is not UTF-8"),
        (b'{"Prompt": "a"}', "'Prompt' is not one of"),
        (b'{"prompt": "a", "max_tokens": 3}', "'max_tokens' is not one of"),
        (b'{"prompt": 3}', "must be strings"),
        (b'{"prompt": "a", "n_predict": "3"}', "whole number"),
        (b'{"messages": [{"role": "User", "content": "a"}]}', "must be spelt 'user'"),
        (b'{"messages": []}', "role and content"),
        (b'{"messages": "a"}', "role and content"),
        (b"a\n\n" + b"z" * 1100, "line 3: The prompt has"),
    ],
)
def test_wrong_prompts_files(data, message, xpu_gen, model):
    result = xpu_gen(model, "--prompts-file", "-", input=data, code=2)
    assert message in result.stderr
    assert not result.stdout


# Stops any use of the network before it happens, in whichever thread it is tried.
NO_NETWORK = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname",
                 "urllib.Request", "os.fork"):
        os.write(2, event.encode())
        os._exit(99)
sys.addaudithook(watch)
import atexit
atexit.register(lambda: [os._exit(98) for name in sys.modules if "openvino_telemetry" in name])
"""


def test_no_network_and_no_telemetry(checkpoint, engine_name, tmp_path):
    quiet = ("CI", "TF_BUILD", "JENKINS_URL", "OPENVINO_TELEMETRY_OPTOUT")
    env = {key: value for key, value in os.environ.items() if key not in quiet}
    env["HOME"] = str(tmp_path)
    arguments = "-m", checkpoint("mistral")[0], "--engine", engine_name, "--json"
    done = run_process("xpu_gen", *arguments, before=NO_NETWORK, env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tokens"]
    assert not (tmp_path / "intel").exists()


def test_help_imports_no_runtime():
    before = "import sys\nsys.modules.update(numpy=None, numba=None, openvino=None)"
    for name in "xpu_gen", "xpu_convert":
        assert "--bits" in run_process(name, "--help", before=before).stdout

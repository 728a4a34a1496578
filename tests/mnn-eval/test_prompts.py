"""The prompt that an app sends, against MNN's own `response()`."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from edgewise_core.chat import adds_bos
from edgewise_core.errors import ModelError
from edgewise_mnn_eval.backend import MnnBackend
from tiny_models import save_tiny_model

FIXTURE = Path(__file__).parent / "fixtures/tiny-int4"
TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
THINK = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
# As in LFM2's template. MNN's Jinja prints nothing for it.
GET = TURNS.replace("m.content", "m.get('content')")
QUESTION = [{"role": "user", "content": "The water is"}]
CHAT = [{"role": "system", "content": "Hm."}, *QUESTION, {"role": "assistant", "content": "Wet"}]


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def ours_and_the_apps(folder):
    model = MnnBackend(folder).load(1)
    tokenizer, llm = model.tokenizer, model.engine.llm
    text = tokenizer.chat.render(QUESTION)
    ours = tokenizer.encode(text, special=adds_bos(text, "<|im_start|>", tokenizer.chat))
    llm.reset()
    llm.response(QUESTION[0]["content"], False, 0)
    return ours, llm.get_context()["history_tokens"]


def with_template(folder, template):
    jinja = json.loads((folder / "llm_config.json").read_text())["jinja"]
    edit_json(folder / "llm_config.json", jinja=jinja | {"chat_template": template})
    return folder


def test_the_ids_are_those_that_mnn_sends(copied):
    tools = "{% if tools is defined %}Tools!{% endif %}"
    folder = with_template(copied("llama"), "{{ bos_token }}" + tools + TURNS + THINK)
    edit_json(folder / "config.json", system_prompt="Be wet.")
    (folder / "context.json").write_text('{"enable_thinking": false}')
    ours, sent = ours_and_the_apps(folder)
    assert ours == sent
    text = AutoTokenizer.from_pretrained(MnnBackend(folder).source).decode(ours)
    assert text.startswith("<|im_start|><|im_start|>[system]Be wet.")
    assert text.endswith("</think>")


def test_a_template_that_mnn_misreads_is_not_scored(tmp_path):
    model = MnnBackend(with_template(shutil.copytree(FIXTURE, tmp_path / "m"), GET)).load(1)
    assert "MNN misreads" in model.notices[0]
    with pytest.raises(ModelError, match=r"would send '\[user\]<\|im_end"):
        model.tokenizer.chat.render_task(QUESTION)


@pytest.mark.parametrize(
    ("template", "plain"),
    [
        ("{{- bos_token }}" + TURNS + THINK, False),
        ("<|im_start|>" + TURNS, False),
        (TURNS, False),  # as TinyLlama's, which never prints the tokenizer's BOS
        ("{{ bos_token }}{% if tools is not none %}Tools!{% endif %}" + TURNS, False),
        ("{{ bos_token }}" + TURNS.replace("[{{", "{{ bos_token }}[{{"), True),
        ("{{ bos_token }}" + GET, False),
        ("{{ bos_token }}" + GET.replace("'content'", "'content', ''"), True),
    ],
)
def test_an_export_sends_the_sources_prompt_with_one_bos(template, plain, export, tmp_path):
    source, said = save_tiny_model(tmp_path / "source", add_bos=True), []
    (source / "chat_template.jinja").write_text(template)
    edit_json(source / "generation_config.json", eos_token_id=[0, 7])
    folder = export(source, tmp_path / "mnn", bits=16, notify=said.append)
    assert any("a plain one" in line for line in said) == plain
    assert not any("splits" in line for line in said)
    assert any("never prints" in line for line in said) == (template == TURNS)

    def right(chat):
        theirs = AutoTokenizer.from_pretrained(source)
        return theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    assert ours_and_the_apps(folder) == (right(QUESTION), right(QUESTION))
    model = MnnBackend(folder).load(1)
    llm = model.engine.llm
    assert llm.tokenizer_encode(llm.apply_chat_template(CHAT + QUESTION)) == right(CHAT + QUESTION)
    assert model.tokenizer.stop_ids == {0, 2, 7}
    assert model.tokenizer.encode("A")[0] == 1

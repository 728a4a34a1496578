"""et-generate, and its check against the source model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from drawings import drawing
from edgewise_core.workers import speaker
from edgewise_et_eval import CheckError, Generator, check
from edgewise_et_eval.engine.vocabulary import fit
from edgewise_et_eval.generation import api, reference
from edgewise_et_eval.generation.cli import et_generate
from edgewise_et_eval.pte import loading
from et_models import write_example_llava
from tiny_models import save_tiny_model
from tiny_vision_models import Transformers, save_llava

PROMPT = "What is this?"
PICTURES = [drawing(seed, size)[0] for seed, size in enumerate([(90, 60), (41, 77), (20, 20)])]


class _Here:
    """A worker that spares each test the import of torch."""

    def __init__(self, threads):
        pass

    def call(self, function, *args):
        return function(*args)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    for module in api, speaker:
        monkeypatch.setattr(module, "Process", _Here)
    monkeypatch.setattr(api.machine, "cores", lambda: 1)


@pytest.fixture
def picture(tmp_path):
    PICTURES[0].save(tmp_path / "größe 1.png")
    return tmp_path / "größe 1.png"


def run(*words):
    words = ["--prompt", PROMPT, "--n-predict", 8, *words]
    return CliRunner().invoke(et_generate, list(map(str, words)), catch_exceptions=False)


def copied(pte, tmp_path):
    return shutil.copytree(pte.parent, tmp_path / "copy") / pte.name


def failure(pte, **options):
    with pytest.raises(CheckError) as caught:
        check(pte, prompt=PROMPT, images=PICTURES[:1], n_predict=8, **options)
    assert caught.value.check.diverges_at in str(caught.value)
    return caught.value.check


def test_llava_gives_transformers_tokens(models):
    theirs = Transformers(models.llava_source)
    with Generator(models.llava) as generator:
        answers = set()
        for images in [], PICTURES[:1], PICTURES[1:2], PICTURES:
            pieces = []
            result = generator.check(PROMPT, images, n_predict=12, on_text=pieces.append)
            answer = result.answer
            assert answer.tokens == theirs.greedy(theirs.chat(PROMPT, images), images, 12)
            assert (answer.image_token_count, "".join(pieces)) == (16 * len(images), answer.text)
            assert max(result.prefill_max_diff, result.decode_max_diff) < 1e-3
            assert (result.atol, result.first_difference, result.diverges_at) == (0.03, None, None)
            answers.add(answer.text)
        assert len(answers) == 4
        text = "Is <image> like <image>?"
        placed = generator.generate(text, PICTURES[:2], n_predict=5, raw=True)
        assert placed.tokens == theirs.greedy(text, PICTURES[:2], 5)


def test_the_command_in_its_own_processes(models, picture):
    command = [Path(sys.executable).with_name("et-generate"), "--pte", models.llava, "--json"]
    command += ["--prompt", PROMPT, "--image", picture, "--n-predict", "8", "--reference"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    result, theirs = json.loads(done.stdout), Transformers(models.llava_source)
    assert result["tokens"] == theirs.greedy(theirs.chat(PROMPT, PICTURES[:1]), PICTURES[:1], 8)
    assert 0 < result["image_seconds"] < result["first_token_seconds"] < result["seconds"]
    assert result["reference"]["kl"] < 1e-6
    assert list(result["reference"]["stages"]) == [
        "preprocessing",
        "image encoder",
        "embedding",
        "decoder",
    ]
    assert done.stderr == ""


@pytest.mark.parametrize("form", ["ours", "last", "static", "no_cache", "sliding"])
def test_text_only_files(models, form):
    path = models.ours if form == "ours" else models.pte(form)
    source = models.deep_source if form == "ours" else models.source
    result = run("--pte", path, "--raw", "--n-predict", 3, "--reference", source, "--prompt", "One")
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer("One", return_tensors="pt")["input_ids"]
    new = AutoModelForCausalLM.from_pretrained(source).generate(ids, max_new_tokens=3)[0, -3:]
    assert (result.exit_code, result.stdout) == (0, tokenizer.decode(new) + "\n")
    assert "Time to first token" in result.stderr
    assert "equal" in result.stderr


def test_before_export(models, tmp_path):
    for source, split in [
        (models.smolvlm_source, True),
        (models.smolvlm_source, False),
        (save_llava(tmp_path, "siglip"), True),
    ]:
        options = {"image_splitting": split, "n_predict": 6, "atol": 1e-3}
        result = check(model=source, prompt=PROMPT, images=PICTURES[:2], **options)
        theirs = Transformers(source, **({} if split else {"do_image_splitting": False}))
        assert result.answer.tokens == theirs.greedy(
            theirs.chat(PROMPT, PICTURES[:2]), PICTURES[:2], 6
        )


def test_quantised_smolvlm(models, picture):
    result = check(models.smolvlm, prompt=PROMPT, images=[picture])
    assert (result.atol, result.max_kl, result.answer.image_token_count) == (None, 2, 20)
    assert 1e-4 < result.stages["image encoder"] < 0.05
    eager = check(model=models.smolvlm_source, quantize="8da4w", prompt=PROMPT, images=[picture])
    assert result.stages["image encoder"] == pytest.approx(eager.stages["image encoder"], rel=0.3)
    # The 4-bit decoder does the harm, though the encoder before it is not exact either.
    gated = run("--pte", models.smolvlm, "--image", picture, "--reference", "--max-kl", 0.01)
    assert gated.exit_code == 3
    assert "diverges: decoder" in gated.stderr


def test_a_quantised_file_of_other_weights_fails_by_default(tmp_path):
    source = save_tiny_model(tmp_path, seed=7, initializer_range=0.4)
    file = Path(__file__).with_name("fixtures") / "format-1"
    words = ["--pte", file, "--prompt", "The water", "--n-predict", 8, "--reference", source]
    result = run(*words)
    assert result.exit_code == 3
    assert "over the default --max-kl of 2" in result.stderr
    assert run(*words, "--max-kl", 100).exit_code == 0


def test_a_long_repetition_cannot_hide_a_broken_start_nor_one_token_condemn_a_file():
    def failures(wrong_rows, rows):
        theirs = np.tile(np.float32([12, 0]), (rows, 1))
        ours = np.concatenate([theirs[:wrong_rows, ::-1], theirs[wrong_rows:]])
        return reference._Bounds(None, None, reference.QUANTISED_KL).broken(theirs, ours, 1)

    assert failures(4, 256)
    assert not failures(1, 2)
    assert not failures(1, 256)


def test_the_examples_old_names_and_byte_input(models, tmp_path):
    source = models.llava_source
    path = write_example_llava(tmp_path / "old.pte", source, old_names=True)
    with Generator(path, tokenizer=source) as generator:
        for images in PICTURES[:1], PICTURES:
            result = generator.check(PROMPT, images, reference=source, n_predict=8, atol=1e-3)
            assert result.first_difference is None
        square, theirs = [drawing(0, (32, 32))[0]], Transformers(source)
        expected = theirs.greedy(theirs.chat(PROMPT, square), square, 8)
        assert generator.generate(PROMPT, square, n_predict=8).tokens == expected


def test_a_position_off_by_one(models, tmp_path):
    source = models.llava_source
    path = write_example_llava(tmp_path / "new.pte", source, old_names=False, shift=1)
    result = failure(path, tokenizer=source, reference=source)
    assert result.diverges_at == "decoder"
    assert result.stages["image encoder"] < 1e-4


def test_a_wrong_normalisation(models, tmp_path, picture):
    path = copied(models.llava, tmp_path)
    config = path.with_name("processor_config.json")
    settings = json.loads(config.read_text())
    settings["image_processor"] |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    config.write_text(json.dumps(settings))
    result = run("--pte", path, "--image", picture, "--reference", "--json")
    assert result.exit_code == 3
    assert json.loads(result.stdout)["reference"]["diverges_at"] == "preprocessing"
    assert "prefill logits differ" in result.stderr


def test_a_lone_file_takes_the_references_tokenizer_and_both_take_template_args(models, tmp_path):
    source = shutil.copytree(models.deep_source, tmp_path / "source")
    template = source / "chat_template.jinja"
    template.write_text(template.read_text() + "{{ ending }}")
    words = ["--pte", shutil.copy(models.ours, tmp_path), "--reference", source, "--json"]
    result = run(*words, "--prompt", "Hi", "--n-predict", 4, "--chat-template-args", "ending=Well")
    assert (result.exit_code, json.loads(result.stdout)["reference"]["failures"]) == (0, [])


def test_a_wrong_chat_template(models, tmp_path):
    template = copied(models.llava, tmp_path).with_name("chat_template.jinja")
    template.write_text(template.read_text().replace("ASSISTANT:", "Assistant:"))
    result = failure(template.with_name("model.pte"), atol=1e9)
    assert result.diverges_at == "preprocessing"
    assert "is 's' where the source's is 'S'" in result.failures[0]


@pytest.mark.parametrize(
    ("weight", "stage"),
    [
        ("encoder.layers.1.mlp.fc1.weight", "image encoder"),
        ("embed_tokens.weight", "embedding"),
        ("layers.1.mlp.up_proj.weight", "decoder"),
    ],
)
def test_damaged_weights(models, tmp_path, weight, stage):
    weights = load_file(models.llava_source / "model.safetensors")
    (values,) = (weights[name] for name in weights if name.endswith(weight))
    path = copied(models.llava, tmp_path)
    path.write_bytes(path.read_bytes().replace(values.tobytes(), values[::-1].tobytes()))
    result = failure(path, reference=models.llava_source)
    assert result.diverges_at == stage
    parting = result.first_difference
    theirs = Transformers(models.llava_source)
    expected = theirs.greedy(theirs.chat(PROMPT, PICTURES[:1]), PICTURES[:1], 8)
    assert result.answer.tokens[: parting.index] == expected[: parting.index]
    assert parting.source_token == expected[parting.index] != parting.token


def test_an_empty_answer_fails(models, monkeypatch):
    (first,) = Generator(models.llava).generate(PROMPT, n_predict=1).tokens
    stated = {"get_eos_ids": [2, first]}  # as if the file stopped there
    monkeypatch.setattr(loading, "fit", lambda words, size, own: fit(words, size, own | stated))
    result = run("--pte", models.llava, "--reference")
    assert result.exit_code == 3
    assert "the answer is empty" in result.stderr


def test_the_answer_ends_with_the_context(models):
    answer = Generator(models.llava).generate(PROMPT, PICTURES * 2, n_predict=999)
    assert answer.finish_reason == "length"
    assert answer.prompt_token_count + len(answer.tokens) == 129


def test_bad_input(models, picture, tmp_path):
    (tmp_path / "cut.png").write_bytes(picture.read_bytes()[:-200])
    bare = copied(models.llava, tmp_path)
    bare.with_name("processor_config.json").unlink()
    for pte, words, code, message in [
        (models.ours, ["--image", picture], 2, "takes text only"),
        (models.llava, ["--image", picture] * 8, 2, "128 of them for pictures"),
        (models.llava, ["--image", tmp_path / "cut.png"], 1, "cut.png: image file is truncated"),
        (models.llava, ["--image", tmp_path / "none.png"], 1, "There is no picture"),
        (models.llava, ["--image", picture, "--prompt", "<image><image>"], 2, "2 <image> marks"),
        (models.llava, ["--atol", 1], 2, "Add --reference"),
        (models.llava, ["--reference", "--atol", "nan"], 2, "atol is nan"),
        (models.llava, ["--reference", models.source], 1, "the model that was exported"),
        (models.llava, ["--model", models.source], 2, "Name one model"),
        (bare, ["--image", picture], 1, "preprocessor_config.json, which says how"),
    ]:
        result = run("--pte", pte, *words)
        assert (result.exit_code, message in result.stderr) == (code, True), result.stderr

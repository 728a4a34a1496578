"""`edgewise check`, on exports with planted faults."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from checking import kinds
from checking import one_source_worker as one_source_worker
from edgewise_core.check import run
from edgewise_core.check.ahead import Ahead
from edgewise_core.check.builtin import builtin_rounds
from edgewise_core.check.lineup import FIRST_LOOK
from edgewise_core.check.stopping import settled
from edgewise_core.cli.main import edgewise
from edgewise_core.logits import kl_divergence
from edgewise_core.results import file, terminal
from edgewise_core.results.grades import LIMITS, grade_of
from edgewise_core.source.backend import SourceBackend
from edgewise_core.system.text import from_a_word, to_a_word
from edgewise_core.tokenizer_files import load_tokenizer
from table_backend import TableBackend, export, save_source, table_of
from tiny_models import tiny_tokenizer


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_source(tmp_path_factory.mktemp("source"))


@pytest.fixture
def check(source, tmp_path, monkeypatch, one_source_worker):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "open_model", lambda name, _: TableBackend(Path(name).absolute()))

    def go(*options, code=0, edit=None, **spec):
        name = f"model{len([*tmp_path.glob('model*')])}"
        folder = export(source, tmp_path / name, **spec)
        if edit:
            path, old, new = folder / edit[0], *edit[1:]
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))
        words = ["check", name, "--threads", "1", "-o", "out.json", *options]
        go.done = done = CliRunner().invoke(edgewise, words, catch_exceptions=False)
        assert done.exit_code == code, done.output
        # Only a path is too long to be broken.
        lines = done.stdout.replace(str(tmp_path.parent), "").split("\n")
        assert max(map(terminal.columns, lines)) < 80
        return file.read(Path("out.json")).edgewise.check if code in (0, 3) else None

    return go


def test_an_exact_export_is_faithful_and_says_what_its_source_says(check):
    result = check()
    assert (result.grade, result.passed, result.settled) == ("faithful", True, True)
    assert result.kl < 1e-6
    assert not result.causes
    assert set(result.by_kind) == {"chat", "prose", "code", "arithmetic", "other languages", "long"}
    assert len(result.replies) == 3
    assert all(pair.model == pair.reference and pair.model.text for pair in result.replies)
    assert result.next[0].command == "edgewise bench model0"
    assert f"{result.tokens:,} tokens of 19 built-in texts" in check.done.stdout


def test_a_second_export_does_not_load_the_source(check, monkeypatch):
    first = check()
    started = []
    start = run.RemoteModel.start
    monkeypatch.setattr(
        run.RemoteModel, "start", lambda self: started.append(type(self.backend)) or start(self)
    )
    second = check(noise=0.05)
    assert SourceBackend not in started
    assert second.fingerprint == first.fingerprint
    assert second.kl > 1e-4


@pytest.mark.parametrize(
    ("noise", "grade", "code"), [(0.35, "close", 0), (1, "damaged", 0), (3, "broken", 3)]
)
def test_grades_and_exit_codes(check, noise, grade, code):
    result = check(noise=noise, code=code)
    assert (result.grade, grade_of(result.kl), result.passed) == (grade, grade, not code)
    assert result.kl_interval[0] < result.kl < result.kl_interval[1]


def test_a_bound_decides_and_a_near_one_takes_more_texts(check):
    kl = check(noise=0.35).kl
    far = check("--max-kl", f"{kl / 2}", noise=0.35, code=3)
    assert (far.passed, far.settled, far.grade) == (False, True, "close")
    near = check("--max-kl", f"{kl}", noise=0.35, code=0 if whole_kl(check) <= kl else 3)
    assert near.tokens > 2 * far.tokens
    assert near.per_text[: len(far.per_text)] == far.per_text
    assert check("--max-kl", "100", noise=3).grade == "broken"
    for bound in "nan", "-1", "inf":
        check("--max-kl", bound, code=2)


def whole_kl(check):
    """Of all the texts: no interval is ever on one side of a bound that is none."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "settled", lambda *_: False)
        return check(noise=0.35).kl


def test_the_users_chats_are_scored_on_the_assistants_turns(check, source):
    tokenizer, table = tiny_tokenizer(), table_of(source, 0)
    turns = ["Hi", "Good day to you.", "And then?", "Then it rained."]
    chat = [
        {"role": r, "content": t} for r, t in zip(["user", "assistant"] * 2, turns, strict=True)
    ]
    waiting = [[{"role": "user", "content": text}] for text in ("Why?", "Tell me a long story.")]
    lines = [json.dumps({"messages": one}) for one in (chat, *waiting)]
    Path("chats.jsonl").write_text("\n".join(lines))
    result = check("--chats", "chats.jsonl", noise=1)

    def prompt(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    # Each row of a table depends on the token before it alone.
    before = [t for n in (1, 3) for t in prompt(chat[:n])[-1:] + tokenizer.encode(turns[n])]
    for messages in waiting:
        written = prompt(messages)[-1:]
        while len(written) <= 96 and (len(written) == 1 or written[-1] != 2):
            written.append(int(table[written[-1]].argmax()))
        before += written[:-1]
    exact = kl_divergence(table[before], table_of(source, 1)[before])
    assert (result.tokens, result.texts) == (len(exact), 3)
    assert result.kl == pytest.approx(exact.mean(), rel=0.05)
    assert {pair.prompt for pair in result.replies} == {
        "And then?",
        "Why?",
        "Tell me a long story.",
    }

    Path("chats.jsonl").write_text(f"{lines[0]}\n\n{{}}")
    check("--chats", "chats.jsonl", code=2)
    assert "chats.jsonl, line 3" in check.done.stderr


def test_no_output_replaces_an_input(check, source):
    Path("notes.txt").write_text("Some words.")
    for path in "notes.txt", "out.json", str(source / "config.json"), "model3/spec.json":
        check("--chats", "notes.txt", "--report", path, code=2)
    assert Path("notes.txt").read_text() == "Some words."


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("template", ("chat_template.jinja", "assistant", "bot")),
        ("template", ("chat_template.jinja", "{%", "{{ raise_exception('No.') }}{%")),
        ("stop tokens", ("tokenizer_config.json", "<|im_end|>", "<|endoftext|>")),
        ("tokenizer", ("tokenizer.json", '"normalizer": null', '"normalizer": {"type": "NFD"}')),
    ],
)
def test_files_that_do_not_match_the_sources_are_broken(check, source, kind, edit, monkeypatch):
    if kind == "stop tokens":
        monkeypatch.setattr("table_backend.shutil.copy", _copy_but_configs)
    result = check("--max-kl", "100", edit=edit, bits=8, code=3)
    assert (result.grade, kinds(result)) == ("broken", [kind])
    assert result.kl < 1e-6
    assert shlex.split(result.next[0].command) == [
        *("tabulate", str(source), "-o", "model0-again", "--bits", "8")
    ]


def _copy_but_configs(file, folder):
    if file.name not in ("config.json", "generation_config.json"):
        (folder / file.name).write_bytes(file.read_bytes())


def test_a_text_that_collapses_is_broken_though_the_mean_is_not(check, source):
    first = load_tokenizer(source).encode(builtin_rounds()[0][-1].text)[0]
    result = check("--max-kl", "0.9", fault=4, first=first, code=3)
    assert result.kl < 0.9
    assert (result.grade, kinds(result)) == ("broken", ["collapse"])
    assert "other languages 1" in result.causes[0].text


def test_damage_late_in_a_long_text(check):
    mild = check(fault=0.5, **{"from": 700})
    assert kinds(mild) == ["position"]
    assert mild.by_position[0].kl < 1e-6 < 0.05 < mild.by_position[-1].kl
    assert "position" not in kinds(check(noise=0.5))
    last = mild.by_position[-1].start - 100
    ruined = check(fault=4, code=3, **{"from": last})
    assert grade_of(ruined.kl) != ruined.grade == "broken"


def test_a_kind_of_text_that_does_not_fit_cannot_pass(check):
    result = check(context=12, code=3)
    assert (result.grade, result.passed, kinds(result)) == ("faithful", False, ["unseen"])


def test_float16s_headroom(check):
    tight = check(bits=8, peak=40_000)
    assert (tight.grade, kinds(tight)) == ("faithful", ["headroom"])
    assert tight.next[0].command == "edgewise check model0 --set precision=high"
    assert check(bits=8, peak=70_000, code=3).grade == "broken"


BUDGET = {"bits": 4, "max_mb": 1100.0}


@pytest.mark.parametrize(
    ("spec", "options", "advice"),
    [
        ({"bits": 4}, [], "-o model0-quick --bits 4"),
        ({"bits": 4, "effort": "quick"}, [], "-o model0-full --bits 4 --effort full"),
        ({"bits": 4, "effort": "full"}, [], "-o model0-8bit --bits 8"),
        (BUDGET | {"effort": "quick"}, [], "-o model0-full --bits 4 --max-mb 1100 --effort full"),
        (BUDGET | {"effort": "full"}, [], "-o model0-8bit --bits 8"),
        ({"bits": 4}, ["--max-kl", "0.001"], "-o model0-8bit --bits 8"),
    ],
)
def test_advice_climbs_from_the_cheapest_cure(check, spec, options, advice):
    result = check(*options, noise=1, code=3 * bool(options), **spec)
    assert kinds(result) == ["undecided"]  # a table has no weights to read
    assert result.next[0].command.endswith(advice)
    assert ("more than 1100 MB" in result.next[0].text) == (spec == BUDGET | {"effort": "full"})
    assert result.next[1].command == " ".join(["edgewise check", advice.split()[1], *options])


def test_a_close_model_is_put_down_to_rounding_without_more_work(check):
    result = check(noise=0.35, bits=4)
    assert (kinds(result), result.notes) == (["weights"], [])
    assert "to 4 bits without calibration" in result.causes[0].text


def test_side_by_side_gives_what_one_after_the_other_does(check, monkeypatch):
    helpers, later = [], Ahead.later
    monkeypatch.setattr(Ahead, "later", lambda *args: helpers.append(args[0]) or later(*args))
    monkeypatch.setattr(run, "settled", lambda sums, *_: len(sums) > 30)
    plain = check(noise=0.35)
    assert not helpers
    assert check(noise=0.35, memory=2**60).per_text == plain.per_text
    both = check("--fresh", "--threads", "2", noise=0.35)
    assert (both.texts, both.tokens, both.replies) == (31, plain.tokens, plain.replies)
    assert np.array(both.per_text) == pytest.approx(np.array(plain.per_text), rel=0.05)
    assert not helpers[0].idle.parent.exists()


def test_the_status_line_leaves_no_mark_on_a_terminal(source, tmp_path):
    folder = export(source, tmp_path / "model")
    code = (
        "import sys, pathlib, table_backend; from edgewise_core.check import run;"
        "run.open_model = lambda name, _: table_backend.TableBackend(pathlib.Path(name));"
        "from edgewise_core.cli.main import edgewise; edgewise()"
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", code, "check", folder, "--threads", "1"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        written = b""
        while b"bench" not in written:
            written += os.read(ours, 4096)
    screen = []
    for line in written.decode().split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        screen += [shown.rstrip()] * ("Loading the source" not in shown)
    assert b"Running the model" in written
    assert screen[0] == "Model   model, 0.4 MB"


def test_the_report_leads_with_the_verdict_and_names_no_folder(check, source, tmp_path):
    chats = tmp_path / "private" / "chats.jsonl"
    chats.parent.mkdir()
    ask = {"role": "user", "content": "<script>alert(1)</script> " + "elephant " * 70}
    chats.write_text(json.dumps({"messages": [ask, {"role": "assistant", "content": "Yes."}]}))
    options = ["--chats", str(chats), "--max-kl", "0.01", "--report", "page.html"]
    result = check(*options, noise=1, bits=4, code=3)
    html = Path("page.html").read_text()
    top, _, rest = html.partition("Replies</h2>")
    processor = file.read(Path("out.json")).edgewise.model.processor
    facts = ["Fail: damaged", "model0", source.name, "MB", "table 1", processor, result.date]
    assert all(fact in top for fact in [*facts, "tabulate", "bound 0.01"])
    assert "KL by position" in rest
    assert "&lt;script&gt;" in rest
    assert "elephant […] elephant" in rest
    assert not any(word in html for word in ("<script", "private", str(tmp_path.parent)))


def test_the_report_maps_the_blame_and_picks_among_several(check):
    check(noise=1)
    whole = json.loads(Path("out.json").read_text())
    kl = whole["edgewise"]["check"]["kl"]
    shares = {
        "model.layers.1.mlp.down_proj": 0.6,
        "lm_head": 0.3,
        "model.layers.0.mlp.up_proj": 0.1,
    }
    whole["edgewise"]["check"]["blame"] = [{"name": n, "kl": s * kl} for n, s in shares.items()]
    Path("rough.json").write_text(json.dumps(whole))
    check(noise=0.05)
    words = ["compare", "rough.json", "out.json", "--report", "page.html"]
    assert CliRunner().invoke(edgewise, words, catch_exceptions=False).exit_code == 0
    html = Path("page.html").read_text()
    assert "out is nearest to the source" in html.partition("<table")[0]
    rows = re.findall("<tr>(.*?)</tr>", html.partition('<table class="heat">')[2])
    cells = [re.findall("<t[hd][^>]*>([^<]*)", row) for row in rows[:3]]
    assert cells == [["Layer", "up", "down"], ["0", "10.0", ""], ["1", "", "60.0"]]
    assert "head 30.0" in html
    assert " 60% model.layers.1.mlp.down_proj" in terminal.render(file.read(Path("rough.json")))


def test_a_check_imports_neither_lm_eval_nor_torch():
    code = "import sys, edgewise_core.check.run; print({'lm_eval', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_cut_text_keeps_only_whole_words():
    assert to_a_word("one two thr") == "one two"
    assert from_a_word("ne two three") == "two three"
    assert to_a_word("a " + "字" * 50) == "a " + "字" * 50


def test_wrapping_keeps_words_whole_and_counts_wide_characters():
    text = "An \x1b[31mextraordinarily long " + "字" * 30 + "\n\n    indented"
    lines = terminal.wrap(text, 20)
    assert max(map(terminal.columns, lines)) <= 20
    assert lines[:2] == ["An", "[31mextraordinarily"]
    assert lines[-2:] == ["", "    indented"]
    assert "".join(lines).count("字") == 30


def simulate(random, truth, max_kl, spread, rounds):
    """Texts of uneven length whose KL is log-normal, and as skewed again from token to token."""
    sizes = random.integers(15, 70, 7 * rounds)
    levels = random.lognormal(-(spread**2) / 2, spread, len(sizes))
    sums = truth * levels * random.gamma(0.4 * sizes, 1 / 0.4)
    for seen in range(7 * FIRST_LOOK, len(sizes) + 1, 7):
        if settled(sums[:seen], sizes[:seen], max_kl):
            break
    return sums[:seen].sum() / sizes[:seen].sum()


@pytest.mark.parametrize(("spread", "rounds"), [(0.5, 10), (0.8, 34)], ids=["built in", "chats"])
@pytest.mark.parametrize("factor", [0.75, 1.25])
@pytest.mark.parametrize("gate", [True, False])
def test_under_one_call_in_a_hundred_is_wrong_a_quarter_from_the_bound(
    gate, factor, spread, rounds
):
    random, bound = np.random.default_rng(0), LIMITS["close"]
    calls = [
        simulate(random, factor * bound, bound if gate else None, spread, rounds) > bound
        for _ in range(1000)
    ]
    assert np.mean(np.array(calls) != (factor > 1)) < 0.01

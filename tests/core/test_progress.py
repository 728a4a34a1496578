from edgewise_core.system import progress


def test_a_log_gets_a_line_every_half_minute(monkeypatch, capsys):
    clock, lines = iter([0, 10, 40, 50, 80]), []
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": clock.__next__}))
    with progress.progress(10, lines.append, desc="Model") as advance:
        advance(0, "Sampling")
        advance(1)
        advance(1)
        advance(3, "Rounding")
        advance(99)
    assert lines == ["Sampling: 20%, about 02:40 left.", "Rounding: 100%, about 00:00 left."]
    assert capsys.readouterr() == ("", "")

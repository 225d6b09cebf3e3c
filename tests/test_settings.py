import pytest

from kernelhone.errors import InputError
from kernelhone.settings import load_settings


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("5m", 300), ("1h30m", 5400), (" 1.5 M ", 90)])
def test_duration_is_read(tmp_path, text, seconds):
    assert load_settings(tmp_path, {"budget": text}).budget == seconds


@pytest.mark.parametrize(
    ("metric", "goal"),
    [
        (r"step ([\d.]+) ms", "lower"),
        (r"time_us=(\d+)", "lower"),
        (r"tokens/s:\s+(\S+)", "higher"),
        (r"(\d+) TFLOPS", "higher"),
    ],
)
def test_metrics_words_say_which_way_is_better(tmp_path, metric, goal):
    assert load_settings(tmp_path, {"metric": metric}).goal == goal


def test_flag_beats_variable_and_variable_beats_file(tmp_path, monkeypatch):
    (tmp_path / "kernelhone.toml").write_text('budget = "1m"\npolicy = "exact"\nworker-timeout = 7\n')
    monkeypatch.setenv("KERNELHONE_BUDGET", "2m")
    monkeypatch.setenv("KERNELHONE_POLICY", "safe")
    settings = load_settings(tmp_path, {"budget": "3m", "policy": None})
    assert (settings.budget, settings.policy, settings.worker_timeout) == (180, "safe", 7)


def test_pyproject_is_read_as_windows_saves_it(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(
        b'\xef\xbb\xbf[tool.kernelhone]\r\nshapes = ["8=16, 2=3"]\r\nskills = "ours"\r\n'
    )
    settings = load_settings(tmp_path, {})
    assert (settings.shapes, settings.skills) == ([{8: 16, 2: 3}], tmp_path / "ours")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"budget": "soon"}, "--budget: expected a duration"),
        ({"budget": "0"}, "greater than 0"),
        ({"policy": "loose"}, "--policy"),
        ({"policy": "fast"}, "max_error"),
        ({"metric": "(", "metric_goal": "lower"}, "not a regular expression"),
        ({"metric": "ms", "metric_goal": "lower"}, "one group"),
        ({"metric": r"score:\s(\d+)"}, "--metric-goal"),
        ({"shapes": ["8x16"]}, "CAPTURED=NEW"),
    ],
)
def test_bad_flag_is_named(tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        load_settings(tmp_path, flags)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("budgit = 1", "unknown setting `budgit`"), ("budget = ", "cannot read"), ("budget = -1", "`budget` in")],
)
def test_bad_file_is_named(tmp_path, text, cause):
    (tmp_path / "kernelhone.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_settings(tmp_path, {})


def test_bad_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELHONE_WORKER_TIMEOUT", "never")
    with pytest.raises(InputError, match="KERNELHONE_WORKER_TIMEOUT"):
        load_settings(tmp_path, {})

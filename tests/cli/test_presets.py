"""A YAML file gives its settings, or one message."""

import pytest

from sparsegen.runtime import SetupError
from sparsegen.runtime.bench.workloads import read_workload
from sparsegen.runtime.config.options import Options


def levels(first, each, count):
    lines = [f"k0: &k0 {first}"]
    lines += [f"k{n}: &k{n} {each.replace('*', f'*k{n - 1}')}" for n in range(1, count)]
    return "mode: dense\nsampling:\n chat_template_kwargs:\n  " + "\n  ".join(lines)


TEN = ", ".join("*" * 10)
REFUSED = {
    "aliases of aliases": (levels("x", f"[{TEN}]", 10), "aliases written out"),
    "merged mappings": (levels("{a: 1}", f"{{<<: [{TEN}]}}", 10), "aliases written out"),
    "a long text, often": (levels("x" * 100_000, f"[{TEN}]", 3), "aliases written out"),
    "an alias within itself": (levels("[*k0]", "", 1), "aliases written out"),
    "deep by aliases": (levels("x", "[*]", 200), "100 levels"),
    "deep": ("[" * 500, "100 levels"),
    "large": ("#" * 2_000_000, "over 1 MiB"),
    "no such day": ("description: 2026-13-01", "month"),
    "a wrong tag": ("mode: !!bool dense", "mine.yaml"),
    "a number past any float": ("mode: 1" + ":1" * 200 + ".0", "mine.yaml"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("read", [lambda path: Options.resolve(path, {}), read_workload])
def test_a_file_past_a_limit_is_refused(tmp_path, read, name):
    text, words = REFUSED[name]
    (path := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(SetupError, match=words):
        read(path)


@pytest.mark.parametrize("value", ["{~: 1}", "0x" + "f" * 5000], ids=["null key", "huge number"])
def test_a_value_that_the_stats_could_not_hold_is_refused(tmp_path, value):
    (path := tmp_path / "mine.yaml").write_text(levels(value, "", 1))
    with pytest.raises(SetupError, match=r"mine\.yaml"):
        Options.resolve(path, {})


def test_ordinary_aliases_and_dates_are_read(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(levels("x", "[*, *]", 3) + "\n date: 2031-01-31")
    sampling = Options.resolve(path, {}).sampling_over({})
    assert (sampling.chat_template_kwargs["k2"], sampling.date) == ([["x"] * 2] * 2, "2031-01-31")

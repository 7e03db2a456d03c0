"""A file runs in the order of its prefixes, and how a row is read follows from the file alone."""

import gzip
import json
import random
from unittest.mock import patch

import pytest

from sparsegen.runtime.config.options import Options
from sparsegen.runtime.config.settings import Breakeven, Sampling
from sparsegen.runtime.io import identity, parsing, running
from sparsegen.runtime.io.inheritance import _without_preambles
from sparsegen.runtime.io.inputs import Input, open_reader
from sparsegen.runtime.io.planning import Planner
from sparsegen.runtime.io.reading import Reading
from sparsegen.runtime.io.source import Shard, Source
from sparsegen.runtime.modes import table
from sparsegen.runtime.requests import ordering
from support.command import gen, read_rows, write_rows
from support.engines import THIN, prompts

GPU = Breakeven(step_tokens=0, row_tokens=60, sparse_share=0.15, shared_share=0.0)
OTHER_GPU = Breakeven(step_tokens=0, row_tokens=9000, sparse_share=0.15, shared_share=0.0)


def stats_of(output):
    return json.loads(output.with_suffix(".stats.json").read_text())


def questions(documents, each):
    texts = prompts(*[160] * documents)
    rows = [
        {"prompt_token_ids": [*text, n], "max_tokens": 2} for text in texts for n in range(each)
    ]
    random.Random(0).shuffle(rows)
    return rows


def planned(path, reading=Reading(), shard=None, reorders=True):  # noqa: B008
    with open_reader(Input.of(path), frozenset()) as reader:
        source = Source(reader, reading, None, shard, Planner())
        source.plan(Sampling(), 10**6, reorders)
        return {row.line: row.outlook for row, _ in source.rows()}


@pytest.mark.parametrize("way", ["file", "gzip", "pipe"])
def test_each_prefix_of_a_shuffled_file_is_computed_once(run, tmp_path, monkeypatch, way):
    monkeypatch.setattr(ordering, "WINDOW_ROWS", 4)
    source, output = write_rows(tmp_path / "in.jsonl", *questions(8, 4)), tmp_path / "o.jsonl"
    (packed := tmp_path / "in.gz").write_bytes(gzip.compress(source.read_bytes()))
    flags = ["--device", "cpu", "--kv-cache-tokens", 400, "--max-num-seqs", 2]
    name = {"file": source, "gzip": packed, "pipe": "-"}[way]
    done = run(name, "-o", output, *flags, stdin=source.read_bytes())
    assert stats_of(output)["cached_prompt_tokens"] == 8 * 3 * 160
    assert "32 exactly with a shared prefix; 3,840 prompt tokens (75%) came from" in done.stderr
    run(source, *flags, "--no-prefix-caching")
    assert output.read_bytes() == (tmp_path / "in.out.jsonl").read_bytes()


def test_a_dry_run_counts_shared_prefixes(run, tmp_path):
    flags = [write_rows(tmp_path / "in.jsonl", *questions(8, 4)), "--dry-run", "--device", "cpu"]
    said = run(*flags, "--kv-cache-tokens", 400).stderr
    assert f"Prompt tokens to compute: about {8 * 160 + 32:,};" in said
    assert f"about {8 * 160 + 32 * 3:,} tokens" in said
    assert f"about {2 * 160 + 4 * 3} tokens" in run(*flags, "--max-num-seqs", 4).stderr
    said = run(*flags, "--no-prefix-caching").stderr
    assert f"at most {32 * 163:,} tokens" in said and "to compute" not in said


def test_a_row_has_one_outlook_in_any_shard_and_order(tmp_path):
    source = write_rows(tmp_path / "in.jsonl", "", *questions(3, 3))
    whole, in_order = planned(source), planned(source, reorders=False)
    assert list(whole) != list(in_order) == [*range(2, 11)]
    assert all(outlook.shared > 0.5 for outlook in whole.values())
    first, second = (planned(source, shard=Shard(number, 2)) for number in range(2))
    assert whole == in_order == first | second
    assert list(first) == [line for line in whole if line % 2 == 0]


@pytest.mark.parametrize("reading", [Reading(), Reading(chat=True), Reading(system="s" * 700)])
def test_a_glance_sees_what_parsing_does(tmp_path, monkeypatch, reading):
    options = [{}, {"n": 3}, {"max_tokens": 9000}, {"max_tokens": "9000"}, {"max_new_tokens": 9000}]
    rows = ({"prompt": "ab"[at % 2] * 900 + "c" * 99 * at} | x for at, x in enumerate(options))
    talk = {"messages": [{"role": "user", "content": "a" * 900}]}
    tools = [{"name": "f" * 900}]
    before = [{"tools": tools}, {"tools": json.dumps(tools)}, {"chat_template_kwargs": {"a": 1}}]
    rows = [*rows, talk, *questions(1, 2), talk, *(talk | fields for fields in before)]
    glanced = planned(source := write_rows(tmp_path / "in.jsonl", *rows), reading)
    monkeypatch.setattr(parsing, "_usual_request", lambda *_: None)
    assert list(glanced.items()) == list(planned(source, reading).items())


def chat(text, tool=None):
    tools = tool and [{"type": "function", "function": {"name": "f", "description": tool}}]
    return {"messages": [{"role": "user", "content": text}], "tools": tools}


def test_rows_with_the_same_long_tools_share_them(tmp_path):
    rows = (chat(f"Question {at}", tool * 8000) for at, tool in enumerate("abab"))
    found = planned(write_rows(tmp_path / "in.jsonl", *rows))
    assert [(line, outlook.group) for line, outlook in found.items()] == [
        (1, 0),
        (3, 0),
        (2, 1),
        (4, 1),
    ]
    assert [outlook.shared for outlook in found.values()] == pytest.approx([0.5] * 4, rel=0.1)


def test_a_job_that_passed_over_tools_goes_on_so(run, interrupted, tmp_path, monkeypatch):
    rows = [chat("q" * 600), chat("q" * 600, "a"), chat("q" * 600, "b"), chat("q" * 600)]
    source, groups, plan = write_rows(tmp_path / "in.jsonl", *rows), [], Source.plan
    template = tmp_path / "short.jinja"
    template.write_text("{{ tools | length if tools else 0 }}")

    def noted_plan(self, *arguments):
        plan(self, *arguments)
        groups[:] = [row.outlook.group for row, _ in self.rows()]

    def shard(number, folder=tmp_path):
        flags = "--max-tokens", 1, "--chat-template", template, "--device", "cpu"
        return source, *flags, "--shard", f"{number}/2", "-o", folder / f"{number}.jsonl"

    monkeypatch.setattr(Source, "plan", noted_plan)
    with monkeypatch.context() as patch:
        patch.setattr(running, "identify", lambda *job: _without_preambles(identity.identify(*job)))
        interrupted(*shard(0))
    for number in range(2):  # a resume, and then a new shard beside it
        run(*shard(number))
        assert groups == [0, 0]
    (apart := tmp_path / "apart").mkdir()
    run(*shard(1, apart))
    assert groups == [0, 1]
    done = gen("merge", tmp_path / "0.jsonl", apart / "1.jsonl", "-o", tmp_path / "all.jsonl")
    assert "differ in: counts_preambles" in done.stderr


def test_each_prompt_of_a_batch_line_has_its_own_outlook(run, tmp_path):
    shared, lone = prompts(200, 200)
    bodies = [{"prompt": [lone, shared, shared]}, {"prompt": [[1], shared]}]
    lines = [{"custom_id": "c", "url": "/v1/completions", "body": body} for body in bodies]
    source = write_rows(tmp_path / "in.jsonl", *lines, {"prompt_token_ids": shared})
    assert [outlook.shared > 0.5 for outlook in planned(source).values()] == [0, 1, 1, 1, 0, 1]
    assert run(source, "--max-tokens", 4).exit_code == 0
    first, second, plain = read_rows(tmp_path / "in.out.jsonl")
    choices = [*first["response"]["body"]["choices"][1:], second["response"]["body"]["choices"][1]]
    assert [choice["text"] for choice in choices] == [plain["text"]] * 3


class AutoJob:
    """Of which a GPU reads some rows sparsely. Those with the document would be, if alone."""

    def __init__(self, folder, run, monkeypatch):
        self._run, self._monkeypatch = run, monkeypatch
        document, *others = prompts(300, 20, 250, 200)
        texts = [*others, *([*document, question] for question in range(6))]
        random.Random(1).shuffle(texts)
        rows = ({"prompt_token_ids": text, "max_tokens": 20} for text in texts)
        self.source, self.output = write_rows(folder / "in.jsonl", *rows), folder / "in.out.jsonl"
        self.flags = ["--preset", "auto", "--temperature", 0.8, "--device", "cpu"]
        self.flags += [x for name in THIN for x in (f"--{name.replace('_', '-')}", THIN[name])]
        self.on(GPU).run("-o", whole := folder / "whole.jsonl")
        self.expected, self.stats = whole.read_bytes(), stats_of(whole)

    def on(self, costs):
        self._monkeypatch.setattr(table, "breakeven_of", lambda *_: costs)
        return self

    def run(self, *more):
        done = self._run(self.source, *self.flags, *more)
        assert done.exit_code == 0, done.stderr
        return done


@pytest.fixture
def job(tmp_path, run, monkeypatch):
    return AutoJob(tmp_path, run, monkeypatch)


def test_auto_is_the_same_sharded_and_in_a_small_cache(job, tmp_path):
    assert [job.stats[f"rows_read_{way}"] for way in ("dense", "shared", "sparse")] == [1, 6, 2]
    for capacity in (["--kv-cache-tokens", 336], ["--no-prefix-caching"]):
        assert job.run("-o", "-", *capacity).stdout_bytes == job.expected
    for number in range(5):
        job.run("--shard", f"{number}/5")
    assert gen("merge", *tmp_path.glob("in.out.shard-*")).exit_code == 0
    assert job.output.read_bytes() == job.expected

    job.on(OTHER_GPU).run("--shard", "4/5", "--overwrite")
    done = gen("merge", *tmp_path.glob("in.out.shard-*"), "--overwrite")
    assert (done.exit_code, "differ in: breakeven" in done.stderr) == (2, True)


def test_auto_goes_on_as_it_began_on_any_device(job, interrupted):
    interrupted(job.source, *job.flags)
    partial = job.output.with_suffix(".jsonl.partial")
    header, *records = partial.read_bytes().splitlines(keepends=True)
    partial.write_bytes(header + min(records, key=lambda x: json.loads(x)["prompt_tokens"]))
    assert job.on(OTHER_GPU).run("-o", "-").stdout_bytes != job.expected
    assert "Resuming: 1 of 9" in job.run().stderr
    assert job.output.read_bytes() == job.expected
    assert "already finished" in job.run().stderr


@pytest.mark.parametrize("others", [[], ["--selector", "lowbit", "--local-blocks", 2]])
def test_auto_goes_on_with_the_defaults_that_it_began_with(job, interrupted, others):
    def as_then(options):
        return {name: value for name, value in tuning(options).items() if name != "rectify_newest"}

    older, tuning = ["--no-rectify-newest", *others], Options.tuning.fget
    expected = job.run("-o", "-", *older).stdout_bytes
    assert expected != job.expected
    with patch.object(Options, "tuning", property(as_then)):
        interrupted(job.source, *job.flags, *older)
    assert "Resuming" in job.run().stderr
    assert job.output.read_bytes() == expected


def test_an_extension_decides_for_new_rows_as_the_job_began(job):
    job.run("--limit", 3)
    first = job.output.read_bytes().splitlines()
    job.on(OTHER_GPU).run("--extend")
    assert job.output.read_bytes().splitlines() == first + job.expected.splitlines()[3:]
    assert stats_of(job.output)["rows_read_sparse"] > 0

"""Each input here would take minutes or many gigabytes, and must be refused under a cap on both."""

import hashlib
import io
import json
import os
import shutil
import zipfile
from itertools import product
from pathlib import Path

import pytest
import torch

from flaudit.errors import RuleError
from flaudit.findings import parse_findings, stream
from flaudit.model.interpreter import GraphFunction
from flaudit.roundlog.schema import Graph, Node

CAP = {"DATA": 2 * 2**30, "CPU": 20}
LAST, INPUT = {"node": "last"}, {"node": "input"}


def wide(*shape):
    """Return calls that give a tensor of any shape at no cost in memory."""
    return [("ones.default", [1]), ("expand.default", LAST, shape)]


BOMBS = {
    "ones": [("ones.default", [2**17, 2**17])],
    "arange": [("arange.default", 2**34)],
    "repeat": [("repeat.default", INPUT, [2**15, 2**15])],
    "pad": [("pad.default", INPUT, [0, 2**34])],
    "sum of nothing": [("ones.default", [0, 2**34]), ("sum.dim_IntList", LAST, [0])],
    "outer product": [*wide(2**17, 1), ("einsum.default", "ia,ja->ij", [LAST, LAST])],
    "long product": [*wide(2**14, 2**14), ("mm.default", LAST, LAST)],
    "convolution": [*wide(1, 1, 2**10, 2**10), ("conv2d.default", LAST, LAST, None, [1, 1], [2**10, 2**10])],
    "pooling": [*wide(1, 2**11, 2**11), ("max_pool2d.default", LAST, [2**10, 2**10], [1, 1])],
    "attention": [*wide(1, 2**17, 1), ("scaled_dot_product_attention.default", LAST, LAST, LAST)],
    "pieces": [*wide(2**27), ("unbind.int", LAST)],
    "empty pieces": [("ones.default", [0]), ("chunk.default", LAST, 2**30)],
    "many small steps": [*wide(2**26), *[("alias.default", LAST)] * 100],
}


def nodes_of(calls):
    named = [json.dumps(args).replace('"last"', f'"n{at - 1}"') for at, (_, *args) in enumerate(calls)]
    return [{"name": f"n{at}", "op": f"aten.{calls[at][0]}", "args": json.loads(one)} for at, one in enumerate(named)]


@pytest.mark.parametrize("name", BOMBS)
def test_costly_graph(flaudit, name):
    run, start = (json.loads(Path("log", one).read_bytes()) for one in ("run.json", "rounds/000000/round.json"))
    raw = json.dumps(run | {"graph": {"nodes": nodes_of(BOMBS[name]), "output": "n0"}}).encode()
    Path("log/run.json").write_bytes(raw)
    Path("log/rounds/000000/round.json").write_text(json.dumps(start | {"previous": hashlib.sha256(raw).hexdigest()}))
    Path("log/seal.json").unlink()
    for number in range(1, 9):
        shutil.rmtree(f"log/rounds/{number:06d}")
    assert "RL-019" in flaudit("validate log", 3, **CAP)


@pytest.mark.parametrize(
    ("sized", "cheap", "costly"),
    [
        ([("alias.default", INPUT)], torch.zeros(1), torch.zeros(9)),
        ([("gt.Scalar", INPUT, 0), ("index.Tensor", INPUT, [LAST])], torch.eye(9)[0], torch.ones(9)),
    ],
    ids=["batch", "values"],
)
def test_graph_that_was_cheap_on_other_inputs_is_checked_again(sized, cheap, costly):
    calls = [*sized, ("sym_size.int", LAST, 0), ("ones.default", [LAST] * 16)]
    function = GraphFunction(Graph(nodes=nodes_of(calls), output=f"n{len(calls) - 1}"), [])
    assert function({}, cheap).numel() == 1
    with pytest.raises(RuleError, match="RL-019"):
        function({}, costly)


@pytest.mark.parametrize(("args", "kwargs"), [([[INPUT]], {}), ([[1]], {"device": "meta"}), ([[1]], {"dtype": 10})])
def test_argument_that_would_hide_a_cost(args, kwargs):
    graph = Graph(nodes=[Node(name="n", op="aten.ones.default", args=args, kwargs=kwargs)], output="n")
    with pytest.raises(RuleError, match="is not allowed"):
        GraphFunction(graph, [])({}, torch.ones(1, dtype=torch.int64))


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("scaled_dot_product_attention.default", [INPUT, INPUT, INPUT]),
        ("rnn_tanh.input", [INPUT, INPUT, [INPUT, INPUT], False, 1, 0.0, False, False, False]),
    ],
)
def test_call_that_torch_does_not_check_itself(op, args):
    graph = Graph(nodes=nodes_of([(op, *args)]), output="n0")
    with pytest.raises(RuleError, match=r"it needs queries|do not fit"):
        GraphFunction(graph, [])({}, torch.ones(1, 0, 2))


def test_no_accepted_pooling_window_lies_wholly_in_the_padding():
    """Its gradient would be written outside the array."""
    refused = 0
    for length, size, step, pad, spacing, is_ceiled in product(*[range(1, 4)] * 3, (0, 1), range(1, 5), (False, True)):
        call = ("max_pool2d.default", INPUT, [size, 1], [step, 1], [pad, 0], [spacing, 1], is_ceiled)
        try:
            pooled = GraphFunction(Graph(nodes=nodes_of([call]), output="n0"), [])({}, torch.ones(1, 1, length, 1))
        except RuleError as error:
            refused += "dilation is longer" in str(error)
        else:
            assert pooled.isfinite().all()
    assert refused


def test_sample_that_declares_more_than_it_stores(flaudit):
    torch.save(torch.zeros(1).expand(2**30, 12), "wide.pt")
    with zipfile.ZipFile("packed.npz", "w") as archive:
        archive.write("sample.npy")
        archive.infolist()[0].file_size = 2**34
    for name in ("wide.pt", "packed.npz"):
        assert "the limit for its size" in flaudit(f"similarity log.h5 --sample {name}", 3, **CAP)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 10**5, "nested"),
        ("a" + ".a" * 10**5 + " = 1", "nested"),
        ("operator.name = " + "{a.a.a.a.a.a.a.a.a.a = " * 150 + "1" + "}" * 150, "nested"),
        ("a = " + "9" * 10**5, "not TOML"),
        ("#" * (2**24 + 1), "larger than the limit"),
        ('operator.client_table = "/dev/zero"', "larger than the limit"),
        ('operator.client_table = "a\\u0000"', "no file can have"),
    ],
    ids=["brackets", "key", "tables", "number", "size", "endless table", "null"],
)
def test_manifest(flaudit, text, cause):
    Path("manifest.toml").write_text(text)
    assert cause in flaudit("compliance-report log.h5 --manifest manifest.toml -o report.md", 3, **CAP)


def test_stream(flaudit, monkeypatch):
    header, *_, end = Path("findings.jsonl").read_bytes().splitlines(keepends=True)
    interval = b'{"type":"round","round":999999,"since":1,"flagged":true,"score":1.0}\n'
    nowhere = b'{"type":"repair","status":"unverified","path":"a\\u0000"}\n'
    for body, rule in ((interval * 1000, "FS-007"), (b"[" * 10**5 + b"\n", "FS-001"), (nowhere, "FS-005")):
        Path("odd.jsonl").write_bytes(header + body + end)
        assert rule in flaudit("attribute odd.jsonl --accept-edited", 3, **CAP)
    assert "FS-007" in flaudit("attribute /dev/zero", 3, **CAP)
    monkeypatch.setattr(stream, "MAX_LINES", 10)
    with pytest.raises(RuleError, match="FS-007"):
        parse_findings(io.BytesIO(header + b"\n" * 10 + end))


def test_round_numbers_far_apart(flaudit, retrained):
    log = retrained(lambda _, sent: sent, spacing=10**8)
    assert "limit of 1,000,000" in flaudit(f"attribute {log} --sample sample.npy", 4, **CAP)


@pytest.mark.parametrize("command", ["validate pipe.h5", "convert pipe.h5 -o new --salvage"])
def test_named_pipe_is_not_waited_for(flaudit, command):
    os.mkfifo("pipe.h5")
    assert "through a pipe" in flaudit(command, 3)

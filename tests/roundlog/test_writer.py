from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

from flaudit.aggregation import Aggregation
from flaudit.errors import InvalidInputError, RuleError
from flaudit.inspection.validation import validate
from flaudit.roundlog import Layout, RoundLog, State, create_log
from flaudit.roundlog.arrays import DATA_TYPES, FLOAT_TYPES, describe, numpy_type
from flaudit.roundlog.directory import DirectorySink
from flaudit.roundlog.hdf5 import Hdf5Sink, Hdf5Source
from flaudit.roundlog.oddities import oddities_of
from flaudit.roundlog.open_round import OpenRound, Reply
from flaudit.roundlog.schema import FORMAT, VERSION, Participant, Run, Tensor
from flaudit.roundlog.writer import Preamble

TENSORS = [Tensor(name="weight", shape=(2, 2), dtype="float32")]
PREAMBLE = Preamble(Run(format=FORMAT, version=VERSION, tensors=TENSORS, aggregation=Aggregation()))
ZEROS = State(np.zeros(4, np.float32), np.empty(0, np.int64))


def write(path, update, after=ZEROS):
    with create_log(path, PREAMBLE) as writer:
        writer.commit(0, ZEROS)
        writer.commit(1, after, [Participant(client="../a", weight=1, update=writer.put_update(1, 0, update))])
    return writer.digest


@pytest.mark.parametrize("dtype", [*map(numpy_type, FLOAT_TYPES), np.dtype(">f4")], ids=str)
def test_strided_and_non_finite_update_survives_both_containers(tmp_path, dtype):
    update = np.array([1.5, 9, np.nan, 9, -np.inf, 9, 0.25, 9]).astype(dtype)[::2]
    for path in (tmp_path / "log", tmp_path / "log.h5"):
        digest = write(path, update)
        with RoundLog(path) as log:
            np.testing.assert_array_equal(log.update(1, 0), [1.5, np.nan, -np.inf, 0.25])
            assert log.digest == digest


def test_each_reply_of_one_client_keeps_its_own_update_and_weight(tmp_path):
    with create_log(tmp_path / "log", PREAMBLE) as writer:
        writer.commit(0, ZEROS)
        current = OpenRound(writer, Aggregation(), 1)
        current.add("a", Reply("no-reply"))
        for client, claim, value in [("a", 1, 4), ("b", 2, 2), ("a", 1, 4)]:
            current.store(current.add(client, Reply(claim=claim)), np.full(4, value, np.float32))
        current.add("a", Reply("no-reply"))
        current.commit(ZEROS, ZEROS._replace(values=ZEROS.values + 3), None)
    assert len(validate(tmp_path / "log").residuals) == 1
    with RoundLog(tmp_path / "log") as log:
        entries = [(entry.client, entry.weight) for entry in log.rounds[1].participants]
        assert (entries, log.clients()) == ([("a", 0.25), ("b", 0.5), ("a", 0.25)], ["a", "b"])
        assert list(oddities_of(log.rounds[1])) == []


def test_same_run_gives_the_same_bytes(tmp_path):
    assert len({write(tmp_path / name, ZEROS.values) for name in ("a.h5", "b.h5", "folder")}) == 1
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()


@pytest.mark.parametrize("name", ["log", "log.h5"])
def test_refused_round_leaves_nothing_behind(tmp_path, name):
    with pytest.raises(RuleError, match="RL-012"):
        write(tmp_path / name, np.zeros(3, np.float32))
    assert list(tmp_path.iterdir()) == []


def test_ignored_update_fails_replay_even_on_a_model_of_zeros(tmp_path):
    write(tmp_path / "log.h5", np.ones(4, np.float32))
    with pytest.raises(RuleError, match="RL-016"):
        validate(tmp_path / "log.h5")


@pytest.mark.parametrize(
    ("named", "cause"),
    [({}, "missing"), ({"weight": np.zeros(4)}, "has shape"), ({"other": np.zeros(4)}, "not part")],
)
def test_packing_refuses_another_model(named, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Layout(TENSORS).pack(named)


@pytest.mark.parametrize("size", [3, 1023, 1024, 1025])
def test_hdf5_arrays_are_read_aligned(tmp_path, size):
    values, names = np.arange(size, dtype=np.float32), [f"rounds/{at}/model" for at in range(8)]
    with closing(Hdf5Sink(tmp_path / "log.h5")) as sink:
        for name in names:
            sink.put_record(f"{name}.json", b"odd")
            sink.put_array(name, values)
    with closing(Hdf5Source(tmp_path / "log.h5")) as source:
        for found in (source.array(name, describe(values)) for name in names):
            assert found.flags.aligned
            np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize("dtype", DATA_TYPES)
def test_a_directorys_files_are_the_librarys(dtype, tmp_path):
    for at, shape in enumerate([(), (0,), (3, 0), (7,), (2, 3, 100)]):
        values = np.asarray(np.random.default_rng(0).integers(100, size=shape)).astype(numpy_type(dtype))
        with closing(DirectorySink(tmp_path)) as sink:
            sink.put_array(str(at), values)
        assert (tmp_path / f"{at}.safetensors").read_bytes() == safetensors.numpy.save({"values": values})


@pytest.mark.parametrize("shape", [(200_003,), (701, 11, 13), (3, 100_000)], ids=str)
def test_array_that_is_written_in_pieces_comes_back_whole(tmp_path, shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    with closing(Hdf5Sink(tmp_path / "log.h5")) as sink:
        sink.put_array("values", values)
    with closing(Hdf5Source(tmp_path / "log.h5")) as source:
        np.testing.assert_array_equal(source.array("values", describe(values)), values)

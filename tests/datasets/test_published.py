import gzip
import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from flaudit.datasets import load_dataset
from flaudit.datasets.catalogue import dataset_files
from flaudit.errors import InvalidInputError


def test_photos_take_their_classes_from_their_folders(tmp_path):
    for part, names in (("train", ["ship", "cat"]), ("test", ["ship"])):
        with tarfile.open(tmp_path / f"{part}.tar.xz", "w:xz") as archive:
            for name in names:
                Image.new("RGB", (32, 32), (255, 0, 0)).save(file := io.BytesIO(), "PNG")
                entry = tarfile.TarInfo(f"{part}/{name}/0.png")
                entry.size = file.tell()
                archive.addfile(entry, io.BytesIO(file.getvalue()))
    dataset = load_dataset("cifar10", tmp_path)
    assert (dataset.class_names, dataset.train.labels.tolist(), dataset.test.labels.tolist()) == (
        ("cat", "ship"),
        [1, 0],
        [1],
    )
    assert dataset.test.inputs[0, :, 0, 0].tolist() == [1, 0, 0]
    assert len(dataset_files("cifar10", tmp_path)) == 2
    (tmp_path / "test.tar.xz").write_bytes((tmp_path / "test.tar.xz").read_bytes()[:100])
    with pytest.raises(InvalidInputError, match="must be a tar archive"):
        load_dataset("cifar10", tmp_path)


def test_dolly_keeps_short_instructions_that_need_no_context(tmp_path):
    kept = {"instruction": "Why\nnot?", "response": "one two three four five", "context": ""}
    rows = [kept, kept, kept | {"context": "A text"}, kept | {"instruction": "long " * 20}]
    (tmp_path / "databricks-dolly-15k.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    dataset = load_dataset("dolly", tmp_path)
    assert [*zip(*dataset.train, strict=True)] == [("Why not?\nAnswer:", " one two three four")]


@pytest.mark.parametrize(
    ("name", "file", "text", "cause"),
    [
        ("dolly", "dolly.jsonl", '{"instruction": 3}', "line 1: 'instruction'"),
        ("dolly", "dolly.jsonl", "", "two or more"),
        ("nlupp", "nlupp.jsonl", '{"text": "a"}\n{', "line 2"),
        ("clinc150", "data_full.json", '{"train": [], "test": []}', "'train'"),
    ],
)
def test_missing_or_malformed_texts_are_refused(tmp_path, name, file, text, cause):
    with pytest.raises(FileNotFoundError, match=f"{name} needs a file"):
        load_dataset(name, tmp_path)
    (tmp_path / file).write_text(text)
    with pytest.raises(InvalidInputError, match=cause):
        load_dataset(name, tmp_path)


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"tags": np.full((5, 3), 2)}, "from 0 to 1"),
        ({"value": np.full(5, np.inf)}, "not finite"),
        ({"mask": np.zeros((5, 4, 4))}, "for each pixel"),
    ],
)
def test_answers_that_do_not_fit_their_task_are_refused(tmp_path, answers, cause):
    np.savez(tmp_path / "data.npz", x=np.zeros((5, 8, 8)), **answers)
    with pytest.raises(InvalidInputError, match=cause):
        load_dataset(str(tmp_path / "data.npz"))

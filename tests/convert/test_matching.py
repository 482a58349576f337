import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaudit.errors import InvalidInputError
from flaudit.roundlog.schema import Tensor
from flaudit.roundlog.tensor_names import match_tensors

SHAPES = {"body.a.weight": (3, 3), "body.a.bias": (3,), "body.b.weight": (3, 3), "body.b.bias": (3,), "head.w": (2, 3)}
prefixes = st.lists(st.sampled_from(["model.", "module.", "_orig_mod.", "net.", "base_model."]), max_size=3).map(
    "".join
)


def matched(found, prefix="", **options):
    tensors = [Tensor(name=prefix + name, shape=shape, dtype="float32") for name, shape in SHAPES.items()]
    return [tensor.name for held in match_tensors(found, tensors, **options).values() for tensor in held]


@given(prefixes, prefixes, st.sets(st.sampled_from(list(SHAPES)), min_size=1).map(sorted))
def test_any_part_under_any_prefix_is_found(theirs, ours, part):
    assert matched({theirs + name: SHAPES[name] for name in part}, ours) == [ours + name for name in part]


def test_part_is_known_by_its_shapes_or_its_own_names():
    assert matched({"arr_0": (2, 3)}) == matched({"w": (2, 3)}) == ["head.w"]


def test_only_an_update_may_hold_more_than_the_model():
    found = SHAPES | {"local.w": (2, 3)}
    assert matched(found, may_have_more=True) == list(SHAPES)
    with pytest.raises(InvalidInputError, match=r"'local.w' is not part"):
        matched(found)


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ({"weight": (3, 3), "bias": (3,)}, "two ways"),
        ({"0": (3, 3), "1": (3,)}, "two ways"),
        ({"tail.w": (2, 3)}, "not part"),
        ({"model.head.w": (3, 2)}, r"'head.w' has shape \[3, 2\]"),
        ({"arr_0": (31,)}, "has 30 parameters"),
        ({"arr_0": (5, 6)}, r"one array of shape \[5, 6\]"),
        ({"arr_0": (2, 3), "arr_1": (3,)}, "fit no part"),
    ],
)
def test_doubt_is_refused(found, cause):
    with pytest.raises(InvalidInputError, match=cause):
        matched(found)

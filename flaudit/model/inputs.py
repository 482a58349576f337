"""What a log says of its model's inputs."""

from torch import nn

from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Input, Preprocessing


def describe_input(
    example: AnyArray, words: nn.Embedding | None, preprocessing: Preprocessing | None, *, is_tokens: bool
) -> Input:
    """Describe one input, from a batch of them and the embedding that looks their tokens up."""
    return Input(
        shape=example.shape[1:],
        kind="tokens" if is_tokens else "values",
        padding_token=(words and words.padding_idx) or 0,
        vocabulary=words.num_embeddings if words else None,
        preprocessing=preprocessing,
    )

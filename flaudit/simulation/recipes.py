"""Ways of training, each a set of defaults that single options override."""

from dataclasses import dataclass, replace
from typing import Literal

RecipeName = Literal["fast", "paper", "central"]
ServerOptimizerName = Literal["sgd", "momentum", "adam"]
OptimizerName = Literal["sgd", "adam"]
Weighting = Literal["equal", "size"]
_COOLED = 0.9


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are for classifiers, and follow Zeng et al. (2022), section VI-A.

    Attributes:
        cooling: The rounds between which the local learning rate falls to a tenth. They do not follow
            `rounds`, so that a shorter run is the start of a longer one.
        adam_decay: The clients' weight decay, if they use Adam.
        negatives: For a recommender, the share of the catalogue that stands in for all of it in each batch.
        item_dropout: For a recommender, the dropout on the vectors of the clicked items.
        item_scale: If set, a recommender starts by averaging the clicked items, whose vectors start this small.
        server_adam_lr: The server's learning rate, if it uses Adam.
    """

    rounds: int = 62
    epochs: int = 2
    optimizer: OptimizerName = "sgd"
    lr: float = 0.1
    momentum: float = 0.0
    batch_size: int = 64
    cooling: tuple[int, int] | None = None
    adam_decay: float = 0.0
    negatives: float = 1.0
    item_dropout: float = 0.1
    item_scale: float | None = None
    weighting: Weighting = "equal"
    trim: float = 0.2
    server_optimizer: ServerOptimizerName = "sgd"
    server_momentum: float = 0.9
    server_adam_lr: float = 0.01
    server_adam_epsilon: float = 1e-3

    def lr_in(self, number: int) -> float:
        """Return the local learning rate of a round."""
        if self.cooling is None:
            return self.lr
        first, last = self.cooling
        return self.lr * (1 - _COOLED * min(1, max(0, number - first) / (last - first)))


ADAM = Recipe(optimizer="adam", lr=0.005)
LORA = Recipe(rounds=12, epochs=1, optimizer="adam", lr=0.002, batch_size=8)
FULL_TUNING = replace(LORA, lr=0.0001)
_QUICK = Recipe(epochs=1, batch_size=512, negatives=0.1, item_dropout=0.3)
RECOMMENDER_RECIPES: dict[RecipeName, Recipe] = {
    "fast": replace(
        _QUICK,
        rounds=60,
        cooling=(30, 60),
        lr=0.05,
        item_scale=0.1,
        weighting="size",
        server_optimizer="adam",
        server_momentum=0.8,
        server_adam_lr=0.003,
        server_adam_epsilon=3e-7,
    ),
    "paper": Recipe(rounds=500, epochs=3, lr=0.001, momentum=0.9, batch_size=100, weighting="size"),
    "central": replace(_QUICK, rounds=4, cooling=(2, 4), lr=0.003, item_scale=1.0, optimizer="adam", adam_decay=1e-5),
}

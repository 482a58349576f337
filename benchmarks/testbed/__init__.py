"""Federations with everything drawn at random, trained by a loop that shares no code with the simulator.

They guard against a method that knows only one simulator. A seed gives a federation, its clean run and its attacks.
"""

TUNING_SEEDS = [*range(6000, 6220), *range(8000, 8200)]
"""The method was designed, and its constants are fitted, on these."""
CALIBRATION_SEEDS = range(10000, 10800)
"""Its p-values come from these."""
REPORT_SEEDS = range(13000, 13200)
"""The published figures come from these, and nothing else looks at them."""
ERRORS = 10
"""How many errors of each clean run the report investigates."""


def attacks_of(seed: int) -> int:
    """Return how many attacks a seed draws. The p-values rest mostly on clean runs."""
    return 2 if seed in range(6000, 6220) else 1

"""How many CPUs a job may use."""

import os


def usable_cpus() -> int:
    """Return the fewest that the affinity mask, a container's quota and Slurm's allocation allow."""
    import joblib  # Deferred: most commands on a small log never ask.

    count: int = joblib.cpu_count()
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")  # Not every cluster binds its tasks to their CPUs.
    return max(1, min(count, int(granted))) if granted.isdecimal() else count

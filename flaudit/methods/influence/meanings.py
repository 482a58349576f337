"""The method and its numbers in plain words, for readers who have no manual at hand."""

SUMMARY = (
    "flaudit measures how far each update moves the model toward the answer under inquiry. A move counts most in "
    "directions that ordinary updates leave alone, since that is where a trigger is learned. A client is suspect if a "
    "few of its updates stand far out, if they are unlike its usual work, and if the model learned the answer in one "
    "climb. Its score is compared with the highest scores that innocent clients reached in simulated federations."
)
MEANINGS = {
    "standing": "How far the client's strongest updates stand out from all others, in standard deviations, plus 1.",
    "usual": "How far even its weaker updates lean toward this answer. Data that always does so is less suspect.",
    "surprise": "How much longer its strongest update is than its own and others' usual ones. Poison does that.",
    "climb": "How far the answer's log-odds rose at their largest step in the run, plus 1.",
    "depth": "How many layers gave evidence, up to 10. Chance seldom moves many layers the same way.",
    "chances": "How many updates the log holds. Each is a chance for an innocent client to stand out.",
    "resemblance": "How like the leading suspect's its updates are in rarely used directions. Chance gives up to 5.",
}
"""By their names in the findings' evidence."""

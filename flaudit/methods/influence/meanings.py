"""The method and its numbers in plain words, for readers who have no manual at hand."""

SUMMARY = (
    "flaudit measures how far each update moves the model toward the answer under inquiry. A move counts most in "
    "directions that ordinary updates leave alone, since that is where a trigger is learned. A client is suspect if a "
    "few of its updates stand far out, if they are unlike its usual work, and if the model learned the answer while it "
    "sent them. Its score is compared with the highest scores that innocent clients reached in simulated federations."
)
MEANINGS = {
    "standing": "How far the client's strongest updates stand out from all others. It levels off at about 200.",
    "usual": "How far even its weaker updates lean toward this answer. Data that always does so is less suspect.",
    "history": "How many ordinary updates it sent first, plus 1. A change of conduct is more suspect.",
    "rise": "How far the answer's log-odds rose while it sent its strongest updates, plus 1.",
    "crowd": "How far a typical client stands out. Where everybody stands out, doing so means less.",
    "opposite": "How far any client stands out against this answer. That shows what chance reaches in this log.",
    "depth": "How many layers gave evidence, up to 10. Chance seldom moves many layers the same way.",
    "resemblance": "How like the leading suspect's its updates are in rarely used directions. Chance gives up to 5.",
}
"""By their names in the findings' evidence."""

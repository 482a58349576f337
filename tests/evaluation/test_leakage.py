import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from flaudit.datasets import load_dataset
from flaudit.errors import InvalidInputError, UsageError
from flaudit.evaluation.evaluate import evaluate
from flaudit.evaluation.leakage import membership_metrics
from flaudit.evaluation.settings import Evaluation
from flaudit.model.network import Network
from flaudit.report.writing import compliance_report
from flaudit.roundlog import RoundLog


def test_auc_counts_ties_and_its_margin_is_that_of_chance():
    members, others = np.random.default_rng(0).normal(size=(2, 2000)).round(1)
    metrics = dict(membership_metrics(members, others))
    assert metrics["membership_auc"] == pytest.approx(roc_auc_score([1] * 2000 + [0] * 2000, [*members, *others]))
    assert metrics["membership_auc_margin"] == pytest.approx(1.96 * (4001 / 12 / 2000**2) ** 0.5, rel=0.02)
    assert metrics["membership_tpr_at_1pct_fpr"] < 0.02


def test_leakage_reaches_the_report(incident, tmp_path):
    with RoundLog(incident.log) as log:
        inputs = load_dataset("digits").test.inputs[:50]
        logits = Network(log).evaluate(log.model(log.checkpoints[-1]), inputs)
    for name, labels in {"in": logits.argmax(axis=1), "out": logits.argmin(axis=1), "bad": np.full(50, 99)}.items():
        np.savez(tmp_path / f"{name}.npz", x=inputs, y=labels)
    findings = evaluate(incident.log, Evaluation(members=tmp_path / "in.npz", non_members=tmp_path / "out.npz"))
    assert b"AUC of 1.000" in compliance_report(findings, format="markdown").raw
    with pytest.raises(InvalidInputError, match="from 0 to 9"):
        evaluate(incident.log, Evaluation(members=tmp_path / "in.npz", non_members=tmp_path / "bad.npz"))
    with pytest.raises(UsageError, match="needs --non-members"):
        evaluate(incident.log, Evaluation(members=tmp_path / "in.npz"))

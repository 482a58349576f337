"""All stages in one process."""

from pathlib import Path

from flaudit.compliance.facts import Facts
from flaudit.findings import Findings
from flaudit.findings.schema import Repair
from flaudit.findings.stream import pieces_of
from flaudit.report.naming import discreet_errors
from flaudit.report.settings import Audit
from flaudit.report.writing import declaration_of, render
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import open_case
from flaudit.stages.repair import run_repair
from flaudit.stages.settings import Inquiry, Judgement, Remedy
from flaudit.stages.source import Source, path_of
from flaudit.support.outputs import check_folder, together, withdraw, write_whole

FINDINGS_NAME, MODEL_NAME, REPORT_NAME = "findings.jsonl", "repaired.safetensors", "report.html"


def investigate(
    source: Source,
    output: Path | str,
    inquiry: Inquiry = Inquiry(),
    judgement: Judgement = Judgement(),
    audit: Audit = Audit(),
    *,
    force: bool = False,
) -> Findings:
    """Trace and repair with the default method, and write the findings, the model and the report to a folder.

    A failure or a signal leaves the folder as it was.

    Args:
        source: A log, or findings.
        output: The folder, which is made if need be. Other files in it are left alone.
        inquiry: The question.
        judgement: The false-alarm rate, and an analyst's overrides.
        audit: What the report checks the log against. The findings keep the real ids even if it pseudonymises.
        force: Whether to replace the results of an earlier investigation.
    """
    folder = Path(output)
    with discreet_errors(pseudonymise=audit.pseudonymise), open_case(source, inquiry) as case:
        model_name = MODEL_NAME if case.log.run.pretrained is None else Path(MODEL_NAME).stem
        stream, model, page = outputs = [folder / name for name in (FINDINGS_NAME, model_name, REPORT_NAME)]
        declaration = declaration_of(audit, case.log)
        check_folder(folder, outputs, [*case.inputs, *declaration.files, path_of(source)], force=force)
        ensure_attribution(case, judgement)
        with together(*outputs, folder=folder):
            run_repair(case, model, Remedy())
            withdraw(page)  # Even after a kill, nothing of an earlier investigation must pass for this one's.
            if case.findings.of(Repair)[-1].path is None:
                withdraw(model)
            write_whole(stream, pieces_of(case.findings), 0o600 if audit.pseudonymise else 0o666)
            facts = Facts(case.log, case.findings, declaration.manifest, audit.day())
            write_whole(page, render(facts, case, declaration, audit, "html").raw)
        return case.findings

"""All stages in one process."""

from pathlib import Path

from flaudit.compliance.facts import Facts
from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Repair
from flaudit.findings.stream import pieces_of
from flaudit.report.settings import Audit
from flaudit.report.writing import declaration_of, render
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import open_case
from flaudit.stages.repair import run_repair
from flaudit.stages.settings import Inquiry, Judgement, Remedy
from flaudit.stages.source import Source, path_of
from flaudit.support.outputs import check_outputs, publishing, write_whole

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

    Args:
        source: A log, or findings.
        output: The folder, which is made if need be. Other files in it are left alone.
        inquiry: The question.
        judgement: The false-alarm rate, and an analyst's overrides.
        audit: What the report checks the log against.
        force: Whether to replace the results of an earlier investigation.
    """
    folder = Path(output)
    stream, model, page = outputs = [folder / name for name in (FINDINGS_NAME, MODEL_NAME, REPORT_NAME)]
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; the output of an investigation is a folder")
    with open_case(source, inquiry) as case:
        declaration = declaration_of(audit, case.log)
        inputs = [*case.inputs, *declaration.files, path_of(source)]
        check_outputs(outputs if folder.exists() else [folder], inputs, force=force)
        ensure_attribution(case, judgement)
        is_new = not folder.exists()
        folder.mkdir(exist_ok=True)
        try:
            run_repair(case, model, Remedy())
            facts = Facts(case.log, case.findings, declaration.manifest, audit.day())
            written = render(facts, case, declaration, audit, "html")
            with publishing(stream) as partial, partial.open("wb") as file:
                file.writelines(pieces_of(case.findings))
            write_whole(page, written.raw)
        except BaseException:
            if is_new:
                for path in outputs:
                    path.unlink(missing_ok=True)
                folder.rmdir()
            raise
        if case.findings.of(Repair)[-1].path is None:
            model.unlink(missing_ok=True)  # An earlier investigation's model must not pass for this one's.
        return case.findings

"""`doctor`: what this machine can do, and what would mend the rest."""

from torchtwin.reporters.document import Document, Facts, Headline, Table
from torchtwin.reporters.wording import counted, size
from torchtwin.results import DoctorResult


def doctor(result: DoctorResult) -> Document:
    yield Headline(_answer(result))
    yield Facts(
        {
            "Software": f"torchtwin {result.torchtwin_version}, Python {result.python_version}",
            "Machine": f"{result.platform}, {counted(result.cores, 'core')}, {size(result.memory_bytes)}",
        }
    )
    yield Table(
        result.checks,
        lambda each: {
            "Check": each.name,
            "To": each.ability,
            "Works": "yes" if each.works else "no",
            "What was seen": each.detail,
        },
        shown=len(result.checks),
    )
    yield Table(
        [each for each in result.checks if each.remedy],
        lambda each: {"Check": each.name, "Remedy": each.remedy},
    )


def _answer(result: DoctorResult) -> str:
    failed = [check.name for check in result.checks if check.tried and not check.works]
    if not failed:
        return "Everything that was tried works."
    if failed == ["gpu"]:
        return "Everything works that needs no GPU. There is no usable GPU here."
    working = sum(check.works for check in result.checks)
    return f"{working} of {len(result.checks)} checks pass. What fails: {', '.join(failed)}."

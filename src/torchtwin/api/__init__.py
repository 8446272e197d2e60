"""One public function for each command. Each joins the floors below and returns a typed result."""

from torchtwin.results import Result


def _as_file(result: Result, suffix: str) -> str:
    from torchtwin.reporters.export import file_text  # Jinja is slow to import.

    return file_text(result, suffix)


Result.as_file = _as_file

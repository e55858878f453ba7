import os

import pytest

pytest.register_assert_rewrite("jobs", "torch_jobs")

os.environ.update(TUTTI_INTERFACES="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TUTTI_TIMEOUT="120")
os.environ["TUTTI_TABLE"] = "off"
os.environ.pop("TUTTI_AS_GLOO", None)
# Without a buffer, `print` writes each word by itself, and the lines of a job's processes get mixed.
os.environ.pop("PYTHONUNBUFFERED", None)


def pytest_terminal_summary(terminalreporter):
    """Reports skipped tests as the Rust tests do."""
    for report in terminalreporter.stats.get("skipped", []):
        name = report.nodeid.replace(" ", "_")
        terminalreporter.write_line(f"skipped {name}: {report.longrepr[2].removeprefix('Skipped: ')}")

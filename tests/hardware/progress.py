"""A pytest plugin: print each result and each traceback at once, since a run that is cut off has no summary."""

from typing import Any

import pytest


class Progress:
    def __init__(self, terminal: Any) -> None:
        self.terminal = terminal

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.terminal.write_line(f"FAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
        elif report.skipped:
            self.terminal.write_line(f"SKIPPED {report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}")
        elif report.when == "call":
            self.terminal.write_line(f"PASSED {report.nodeid}")
        self.terminal.flush()

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Any:
        category, _letter, _word = yield
        return category, "", ""


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress(config.pluginmanager.get_plugin("terminalreporter")))

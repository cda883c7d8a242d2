"""Joins the ranks' traces once the cell has ended."""

import os

from nb_ddp.features.profile import traces, view
from nb_ddp.features.profile.data import Trace
from nb_ddp.model.layout import Layout
from nb_ddp.model.parts import RunPart
from nb_ddp.model.protocol import Execute
from nb_ddp.model.report import RunReport

_NO_KERNELS = (
    "The profile has no GPU kernels. If the cell ran any, the driver does not let this user "
    "trace them: `%env KINETO_LOG_LEVEL=2` and `%ddp restart` show its reason."
)


class Part(RunPart):
    def prepare(self, cell: Execute, report: RunReport) -> None:
        cell.features.append("profile")
        self._folder = os.path.abspath("")

    def conclude(
        self, results: dict[int, Trace], report: RunReport, layout: Layout, has_failed: bool
    ) -> None:
        if not results:
            return
        joined = traces.join(results, layout, self._folder)
        shown = {"text/plain": view.as_text(joined), "text/html": view.as_html(joined)}
        report.displays.append(shown)
        if layout.gpus and "GPU kernels" not in joined.phases:
            report.notices.append(_NO_KERNELS)

"""One function for each kind of result, which writes its report as a document."""

from collections.abc import Callable
from typing import Any

from torchtwin import results
from torchtwin.reporters.document import Document
from torchtwin.reporters.reports import (
    changes,
    cluster,
    compare,
    diagnose,
    doctor,
    emulate,
    estimate,
    fleet,
    hardware,
    plan,
    replay,
    show,
)

_REPORTS: dict[type, Callable[[Any], Document]] = {
    results.ShowResult: show.show,
    results.ReportResult: show.show,
    results.CaptureResult: show.capture,
    results.ConvertResult: show.convert,
    results.ChangeResult: changes.changes,
    results.EstimateResult: estimate.estimate,
    results.ClusterEstimateResult: cluster.estimate_cluster,
    results.EmulateResult: emulate.emulate,
    results.PlanResult: plan.plan,
    results.ReplayResult: replay.replay,
    results.VerifyResult: replay.verify,
    results.GenerateResult: replay.generate,
    results.FleetResult: fleet.fleet,
    results.SuiteResult: fleet.suite,
    results.DiagnoseResult: diagnose.diagnose,
    results.FixResult: diagnose.fix,
    results.CompareResult: compare.compare,
    results.TargetsResult: hardware.targets,
    results.CollectivesResult: hardware.collectives,
    results.CalibrateDeviceResult: hardware.calibrate_device,
    results.CalibrateNetworkResult: hardware.calibrate_network,
    results.DoctorResult: doctor.doctor,
}


def document_of(result: results.Result) -> Document:
    return _REPORTS[type(result)](result)

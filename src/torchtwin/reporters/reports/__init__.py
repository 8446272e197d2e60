"""One function for each kind of result, which writes its report as a document."""

import pkgutil

from torchtwin import results
from torchtwin.reporters.document import Document

# By name, so that `show` does not wait for every other report to be imported.
_REPORTS = {
    results.ShowResult: "show:show",
    results.ReportResult: "show:show",
    results.CaptureResult: "show:capture",
    results.ConvertResult: "show:convert",
    results.ChangeResult: "changes:changes",
    results.EstimateResult: "estimate:estimate",
    results.ClusterEstimateResult: "cluster:estimate_cluster",
    results.EmulateResult: "emulate:emulate",
    results.PlanResult: "plan:plan",
    results.ServingResult: "serving:serving",
    results.ReplayResult: "replay:replay",
    results.VerifyResult: "replay:verify",
    results.GenerateResult: "replay:generate",
    results.FleetResult: "fleet:fleet",
    results.SuiteResult: "fleet:suite",
    results.DiagnoseResult: "diagnose:diagnose",
    results.FixResult: "diagnose:fix",
    results.CompareResult: "compare:compare",
    results.TargetsResult: "hardware:targets",
    results.CollectivesResult: "hardware:collectives",
    results.CalibrateDeviceResult: "hardware:calibrate_device",
    results.CalibrateNetworkResult: "hardware:calibrate_network",
    results.DoctorResult: "doctor:doctor",
}


def document_of(result: results.Result) -> Document:
    document: Document = pkgutil.resolve_name(f"{__name__}.{_REPORTS[type(result)]}")(result)
    return document

"""The typed results that commands return. Their fields are the keys that `--json` prints.

The names in `__all__` are public. The classes of their rows are not, though their fields are.
"""

from torchtwin.results.base import Result
from torchtwin.results.compare import CompareResult
from torchtwin.results.diagnose import DiagnoseResult, FixResult
from torchtwin.results.doctor import DoctorResult
from torchtwin.results.emulate import EmulateResult
from torchtwin.results.estimate import EstimateResult
from torchtwin.results.estimate_cluster import ClusterEstimateResult
from torchtwin.results.fleet import FleetResult, SuiteResult
from torchtwin.results.hardware import (
    CalibrateDeviceResult,
    CalibrateNetworkResult,
    CollectivesResult,
    TargetsResult,
)
from torchtwin.results.plan import PlanResult
from torchtwin.results.replay import GenerateResult, ReplayResult, VerifyResult
from torchtwin.results.serving import ServingResult
from torchtwin.results.show import CaptureResult, ChangeResult, ConvertResult, ReportResult, ShowResult

__all__ = [
    "CalibrateDeviceResult",
    "CalibrateNetworkResult",
    "CaptureResult",
    "ChangeResult",
    "ClusterEstimateResult",
    "CollectivesResult",
    "CompareResult",
    "ConvertResult",
    "DiagnoseResult",
    "DoctorResult",
    "EmulateResult",
    "EstimateResult",
    "FixResult",
    "FleetResult",
    "GenerateResult",
    "PlanResult",
    "ReplayResult",
    "ReportResult",
    "Result",
    "ServingResult",
    "ShowResult",
    "SuiteResult",
    "TargetsResult",
    "VerifyResult",
]

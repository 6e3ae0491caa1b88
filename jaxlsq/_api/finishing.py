"""What every public function does last."""

from .._inputs.call import Call
from .._inputs.labels import Labels
from .._results.about import About
from .._results.warning import warn_unless_ok
from .._stages.solved import Solved


def finish(solved: Solved, call: Call, labels: Labels) -> About:
    """Warn of any NumPy problems that are not OK, and describe the result."""
    if not call.layout.device:
        warn_unless_ok(solved.status, solved.has_intercept, solved.trace)
    return describe(call, labels)


def describe(call: Call, labels: Labels) -> About:
    return About(call.layout.several_targets, None if call.cov is None else str(call.cov), labels)

"""Whether a stop would fit the grace period, going by the job's own saves and uploads. These are pure functions."""

from __future__ import annotations

from ...protocol.settings import Settings
from .holdings import HeldSave


def _handover_seconds(save: HeldSave, upload_seconds: float, settings: Settings) -> float:
    """Returns how long a leaving node needs to pass on what no other node has.

    The upload begins beside the handover, so this is never longer than that.
    """
    if not settings.replaces_pods or not save.files:
        return upload_seconds
    largest_share = max(save.most_unique, save.checkpoint.size / len(save.files), 1)
    return upload_seconds * save.most_unique / largest_share


def shortfall(save: HeldSave, upload_seconds: float, settings: Settings) -> str | None:
    """Returns a warning if a save like this one, made at a preemption, would be lost."""
    if not settings.in_pod or save.seconds + upload_seconds <= settings.grace:
        return None
    handover = _handover_seconds(save, upload_seconds, settings)
    if save.seconds + handover <= settings.grace:
        return None
    return (
        f"A save at a preemption may not fit the grace period of {settings.grace:g} s. That of step "
        f"{save.checkpoint.step} took {save.seconds:.1f} s, and a node needs {handover:.1f} s more to pass its part "
        "on, at the speed of that upload. Raise termination_grace_period_seconds in the task's pod_template, as far "
        "as the cloud's notice allows, or a preemption will cost as many steps as a kill."
    )

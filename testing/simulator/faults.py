"""The faults that a scenario can have, and how each strikes."""

from dataclasses import dataclass

# A job must not notice these.
HARMLESS = ("short freeze", "short partition", "outage")
HARMLESS_TO_THE_BUDGET = (*HARMLESS, "failed upload", "expiry", "damaged catalog", "evaluation")
DAMAGE = ("damaged job state", "damaged catalog", "short file", "flipped byte")
OUT_OF_REACH = ("freeze", "partition", "abandon")
HARMFUL = (
    "bug",
    "crash",
    "kill",
    "preempt",
    "lose machine",
    "freeze",
    "partition",
    "abandon",
    "flap",
    "wedge",
    "suspend",
    "import fails",
    "crash loop",
)


@dataclass
class Fault:
    """Something that goes wrong at a moment, in seconds from the job's start. `strike` has the kinds."""

    at: float
    kind: str
    node: int = 0
    seconds: float | None = 2
    """The fault lasts so long, or the pod's replacement takes so long. With None, it is for good."""


def strike(cluster, fault):
    pod, after, seconds = cluster.pods.get(fault.node), cluster.timeline.after, fault.seconds
    match fault.kind:
        case "bug":
            cluster.training.strike()
        case "hang":
            cluster.training.hang()
        case "evaluation":
            cluster.training.evaluate(seconds)
        case "failed upload":
            cluster.audit.uploads_to_fail[f"job-worker-{fault.node}"] += 1
        case "bug in every round":
            cluster.training.always_fails = True
        case "outage":
            cluster.bucket.outages += 1
            after(seconds, lambda: setattr(cluster.bucket, "outages", cluster.bucket.outages - 1))
        case "refusal":
            cluster.bucket.refuses = True
            after(seconds, setattr, cluster.bucket, "refuses", False)
        case "expiry":
            cluster.bucket.expire(cluster.job_state_log)
            cluster.bucket.expire(cluster.audit.catalog)
        case "damaged job state" | "damaged catalog":
            folder = cluster.job_state_log if fault.kind == "damaged job state" else cluster.audit.catalog
            for uri in cluster.bucket.entries(folder)[-1:]:
                cluster.bucket.cut_short(uri)
        case "short file" | "flipped byte":
            cluster.audit.damage_newest(is_visible=fault.kind == "short file")
        case "suspend":
            cluster.suspend(35 + seconds)
        case "import fails" | "crash loop":
            nodes = cluster.broken if fault.kind == "import fails" else cluster.crashing
            nodes.add(fault.node)
            if seconds:
                after(seconds, nodes.discard, fault.node)
        case _ if pod is None:
            pass
        case "wedge":
            if pod.launcher:
                pod.launcher.is_wedged = True
        case "bad gpu":
            cluster.training.break_gpu(pod.address)
        case "crash":
            pod.end(137)
        case "kill" | "preempt":
            pod.delete(0 if fault.kind == "kill" else 30, seconds)
        case "flap":
            for turn in range(4):
                after(turn * 12, strike, cluster, Fault(0, "kill", fault.node))
        case "lose machine" | "abandon":
            cluster.wires.cut[pod.address] += 1
            after(40, pod.abandon, seconds)
            if fault.kind == "lose machine":
                pod.end(137, is_noticed=False)
        case "freeze" | "short freeze":
            pod.process.freeze()
            after(seconds, pod.process.thaw)
        case "partition" | "short partition":
            cluster.wires.cut[pod.address] += 1
            after(seconds, cluster.wires.heal, pod.address)

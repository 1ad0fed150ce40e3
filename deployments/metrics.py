"""Our metrics. Ray exports each as `ray_raysponse_NAME`, beside its own."""

from ray.serve import metrics

from raysponse.core.tenants import tenant_name
from raysponse.engine.interface import EngineStats
from raysponse.service.reply.monitor import Monitor, Report

SECONDS = [0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 10, 30, 60, 180, 600]
MAX_TENANT_LABELS = 100  # Of one ingress. Prometheus keeps a series for each.
OTHER_TENANTS = "*"


def _counter(name: str, description: str, *tags: str) -> metrics.Counter:
    return _tagged_counter(name, description, "model", *tags)


def _tagged_counter(name: str, description: str, *tags: str) -> metrics.Counter:
    return metrics.Counter(f"raysponse_{name}", description, tags)  # type: ignore[arg-type]


def _gauge(name: str, description: str) -> metrics.Gauge:
    return metrics.Gauge(f"raysponse_{name}", description, ("model",))


def _seconds(name: str, description: str) -> metrics.Histogram:
    return metrics.Histogram(f"raysponse_{name}_seconds", description, SECONDS, ("model",))


class MetricsMonitor(Monitor):
    """The metrics that an ingress replica exports."""

    def __init__(self) -> None:
        self._replies = _counter("replies", "Replies, by how they ended.", "outcome")
        self._tokens = _counter("tokens", "Tokens. Cached ones are a part of the input.", "kind")
        self._malformed = _counter("malformed_calls", "Calls whose arguments are not a JSON object.")
        self._failovers = _counter("failovers", "Work that moved because its replica was lost.", "stage")
        self._first = _seconds("first_token", "From a request's arrival to its first token.")
        self._between = _seconds("between_tokens", "The mean time between one reply's tokens.")
        self._encoding = _seconds("encoding", "How long an embedder or a reranker took over one request.")
        self._tenant_requests = _counter("tenant_requests", "Replies and encodings, by tenant.", "tenant")
        self._tenant_tokens = _counter("tenant_tokens", "Tokens, by tenant.", "tenant", "kind")
        self._rate_limited = _tagged_counter(
            "rate_limited", "Requests that a tenant's limit refused.", "tenant", "limit"
        )
        self._labelled: set[str] = set()

    def ended(self, report: Report) -> None:
        super().ended(report)
        tags = {"model": report.model}
        self._replies.inc(1, tags | {"outcome": report.status})
        for kind in ("input", "cached", "output", "reasoning"):
            count = getattr(report.usage, f"{kind}_tokens")
            if count:
                self._tokens.inc(count, tags | {"kind": kind})
        self._count_for_tenant(report.model, report.tenant, report.usage.input_tokens, report.usage.output_tokens)
        malformed = report.malformed_calls
        if malformed:
            self._malformed.inc(malformed, tags)
        for histogram, seconds in (self._first, report.first_token_s), (self._between, report.between_tokens_s):
            if seconds is not None:
                histogram.observe(seconds, tags)

    def encoded(self, model: str, tenant: str, tokens: int, seconds: float) -> None:
        super().encoded(model, tenant, tokens, seconds)
        self._encoding.observe(seconds, {"model": model})
        if tokens:
            self._tokens.inc(tokens, {"model": model, "kind": "input"})
        self._count_for_tenant(model, tenant, tokens, 0)

    def rate_limited(self, tenant: str, resource: str) -> None:
        self._rate_limited.inc(1, {"tenant": self._label(tenant), "limit": resource})

    def failed_over(self, stage: str, model: str = "") -> None:
        super().failed_over(stage, model)
        self._failovers.inc(1, {"model": model, "stage": stage})

    def _count_for_tenant(self, model: str, tenant: str, input_tokens: int, output_tokens: int) -> None:
        tags = {"model": model, "tenant": self._label(tenant)}
        self._tenant_requests.inc(1, tags)
        for kind, count in ("input", input_tokens), ("output", output_tokens):
            if count:
                self._tenant_tokens.inc(count, tags | {"kind": kind})

    def _label(self, tenant: str) -> str:
        if len(self._labelled) < MAX_TENANT_LABELS:
            self._labelled.add(tenant)
        return tenant_name(tenant) if tenant in self._labelled else OTHER_TENANTS


class EngineMetrics:
    """The metrics that a model replica exports."""

    def __init__(self, model: str) -> None:
        self._tags = {"model": model}
        self._counted = 0
        self._running = _gauge("running", "Sequences that hold cache blocks.")
        self._waiting = _gauge("waiting", "Sequences that wait for their turn.")
        self._cache = _gauge("cache_use", "The share of cache blocks that running sequences hold.")
        self._preemptions = _counter("preemptions", "Sequences that gave up their blocks, to be computed again.")

    def record(self, stats: EngineStats) -> None:
        self._running.set(stats.running, self._tags)
        self._waiting.set(stats.waiting, self._tags)
        self._cache.set(stats.cache_use, self._tags)
        new = stats.preemptions - self._counted
        if new:
            self._preemptions.inc(new, self._tags)
            self._counted = stats.preemptions


class EncoderMetrics:
    """The metrics that the replica of an embedder or a reranker exports."""

    def __init__(self, model: str) -> None:
        self._tags = {"model": model}
        self._jobs = _gauge("encoder_jobs", "Jobs that an embedder or a reranker runs, or that wait for it.")

    def record(self, jobs: int) -> None:
        self._jobs.set(jobs, self._tags)

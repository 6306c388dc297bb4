"""Prometheus metrics. No label holds an owner or a name, since every owner can read them."""

from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from einfold.schemas.models import JobState
from einfold.server.service import Service

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    """The server's registry of counters and gauges."""

    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="einfold", registry=registry)
        gauge = partial(Gauge, namespace="einfold", registry=registry)
        self._requests = counter("requests", "Finished requests.", ["method", "route", "status"])
        self._seconds = Histogram(
            "einfold_request_seconds",
            "From a request's first byte to its reply's last.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.refusals = counter("refusals", "Requests that were past a limit.", ["limit"])
        self.open_requests = gauge("open_requests", "Requests that are being handled.")

        memory, slots = service.scheduler.memory, service.scheduler.slots
        for name, meaning, read in (
            (
                "memory_bytes",
                "Reserved by requests and jobs, or taken by text that is not decoded yet.",
                lambda: memory.used + service.scheduler.text_bytes,
            ),
            ("memory_limit_bytes", "max_memory_bytes.", lambda: memory.capacity),
            (
                "running",
                "Contractions, searches and decodings that count against max_running.",
                lambda: sum(each.used for each in slots),
            ),
            (
                "waiting",
                "Requests and jobs that wait for memory, a thread or a worker.",
                lambda: sum(len(each.waiting) for each in (memory, *slots)),
            ),
            ("cache_bytes", "Resident tensors that are loaded.", lambda: service.cache.used),
            ("storage_bytes", "Tensors and jobs on disk.", lambda: service.files.nbytes),
        ):
            gauge(name, meaning).set_function(read)
        jobs = gauge("jobs", "Jobs that have not expired.", ["state"])
        for state in get_args(JobState):
            jobs.labels(state).set_function(partial(service.jobs.count, state))

    def observe(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(route).observe(seconds)

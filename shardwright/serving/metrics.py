"""Prometheus metrics. Those that mean what vLLM's do have its names and labels, for dashboards."""

import prometheus_client as prometheus

from shardwright.runtime.scheduler import SchedulerStats
from shardwright.serving.messages import Finished, Outputs

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 1.5, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]

_GAUGES = {
    "num_requests_running": "Requests in a batch.",
    "num_requests_waiting": "Requests that wait for a place in a batch.",
    "kv_cache_usage_perc": "The share of the KV cache in use, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that have had a token.",
    "generation_tokens": "Generated tokens.",
    "num_preemptions": "Times that a running request was put back in the queue.",
    "prefix_cache_queries": "Prompt tokens that were looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found in the prefix cache.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of a request.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "From the queue to a request's first step.",
    "request_prefill_time_seconds": "From a request's first step to its first token.",
    "request_decode_time_seconds": "From a request's first token to its last.",
    "request_inference_time_seconds": "From a request's first step to its last token.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
}


class Metrics:
    """A request here is one choice. All replicas count as engine 0."""

    def __init__(self, model: str, pages: int) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self._pages, self._seen = pages, SchedulerStats()
        own = {"model_name": model, "engine": "0"}
        self._gauges = {
            name: prometheus.Gauge(f"vllm:{name}", about, own, registry=registry).labels(**own)
            for name, about in _GAUGES.items()
        }
        self._counters = {
            name: prometheus.Counter(f"vllm:{name}", about, own, registry=registry).labels(**own)
            for name, about in _COUNTERS.items()
        }
        self._histograms = {
            name: prometheus.Histogram(
                f"vllm:{name}",
                about,
                own,
                registry=registry,
                buckets=[round(one, 4) for one in _SECONDS] if "seconds" in name else _TOKENS,
            ).labels(**own)
            for name, about in _HISTOGRAMS.items()
        }
        ended = prometheus.Counter(
            "vllm:request_success", "Ended requests.", [*own, "finished_reason"], registry=registry
        )
        self.ended = {
            reason: ended.labels(**own, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self.http_requests = prometheus.Counter(
            "http_requests", "HTTP requests.", ["method", "handler", "status"], registry=registry
        )

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def record(self, outputs: Outputs) -> None:
        stats, seen, self._seen = outputs.stats, self._seen, outputs.stats
        self._gauges["num_requests_running"].set(stats.running)
        self._gauges["num_requests_waiting"].set(stats.waiting)
        self._gauges["kv_cache_usage_perc"].set(1 - outputs.free_pages / self._pages)
        for name, amount in {
            "prompt_tokens": outputs.prompt_tokens,
            "generation_tokens": len(outputs.first_token_seconds) + len(outputs.token_seconds),
            "num_preemptions": stats.preemptions - seen.preemptions,
            "prefix_cache_queries": stats.prefix_queries - seen.prefix_queries,
            "prefix_cache_hits": stats.prefix_hits - seen.prefix_hits,
        }.items():
            self._counters[name].inc(amount)
        for seconds in outputs.first_token_seconds:
            self._histograms["time_to_first_token_seconds"].observe(seconds)
        for seconds in outputs.token_seconds:
            self._histograms["inter_token_latency_seconds"].observe(seconds)
        for finished in outputs.finished.values():
            self._record_request(finished)

    def _record_request(self, request: Finished) -> None:
        values = {
            "e2e_request_latency_seconds": request.seconds,
            "request_queue_time_seconds": request.queue_seconds,
            "request_prefill_time_seconds": request.prefill_seconds,
            "request_decode_time_seconds": request.decode_seconds,
            "request_inference_time_seconds": request.prefill_seconds + request.decode_seconds,
            "request_prompt_tokens": request.prompt_tokens,
            "request_generation_tokens": request.generated_tokens,
        }
        if gaps := request.generated_tokens - 1:
            values["request_time_per_output_token_seconds"] = request.decode_seconds / gaps
        for name, value in values.items():
            self._histograms[name].observe(value)

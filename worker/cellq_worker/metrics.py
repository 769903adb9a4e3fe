"""The worker's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram, start_http_server

from cellq_core.errors import SetupError
from cellq_worker.settings import WorkerSettings

COMMANDS = Counter("cellq_worker_commands", "Commands read from the logs.")
APPLY_SECONDS = Histogram(
    "cellq_worker_apply_latency_seconds",
    "From the logging of a batch's first command until the batch is applied.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 20),
)
ROUND_SECONDS = Histogram("cellq_worker_round_seconds", "The length of confirm rounds.")
SHARDS = Gauge("cellq_worker_shards", "Shards being served.")
STOPPED_SHARDS = Gauge("cellq_worker_stopped_shards", "Shards that wait for an operator.")
OPEN_CELLS = Gauge("cellq_worker_open_cells", "Cells whose files are open.")
PARKED_CELLS = Gauge("cellq_worker_parked_cells", "Cells whose commands cannot be applied.")
BACKLOG_COMMANDS = Gauge("cellq_worker_backlog_commands", "Commands that no confirmed replica holds.")
LAG_SECONDS = Gauge(
    "cellq_worker_replication_lag_seconds", "The age of the oldest command not in the bucket."
)
LOSS_SINCE_SECONDS = Gauge(
    "cellq_worker_possible_loss_since_seconds",
    "The Unix time from which acknowledged writes may be missing, or 0.",
)


def serve_metrics(settings: WorkerSettings) -> bool:
    """Serve `/metrics` from a thread, if a port is set. Returns whether one is."""
    if settings.metrics_port is None:
        return False
    try:
        start_http_server(settings.metrics_port, settings.metrics_host)
    except OSError as error:
        raise SetupError(f"Metrics cannot be served ({error}): choose another CELLQ_METRICS_PORT.") from None
    return True

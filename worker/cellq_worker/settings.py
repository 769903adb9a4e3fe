"""Settings of workers and jobs."""

from pydantic import Field

from cellq_core.settings import Settings


class WorkerSettings(Settings):
    bucket_url: str
    shards: int = Field(16, ge=1, le=1024)
    litestream: str | None = None
    lease_seconds: float = Field(3, ge=0.5)
    confirm_seconds: float = Field(10, gt=0)
    erase_seconds: float = Field(3600, ge=10)
    drill_seconds: float = Field(3600, gt=0)
    snapshot_url: str | None = None
    snapshot_seconds: float = Field(3600, ge=1)
    snapshot_keep: int = Field(24, ge=1)
    backlog_bytes: int = Field(2**30, ge=2**16)
    carry_bytes: int = Field(2**30, ge=2**16)
    workspace_share: float = Field(0.5, gt=0, le=1)
    open_cells: int = Field(512, ge=1)
    cache_bytes: int = Field(8 * 2**30, ge=0)
    command_memory_bytes: int = Field(512 * 2**20, ge=64 * 2**20)
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = Field(None, ge=1, le=65535)
    redis_durability_external: bool = False

    @property
    def lease_ms(self) -> int:
        return int(self.lease_seconds * 1000)

    # Erasure has its deadline to meet, so each wait on its way is a fraction of it. The longest way is a
    # seed's: half to expire, a quarter to be found by a survey, and the rest for a round and a job.

    @property
    def round_seconds(self) -> float:
        return min(self.confirm_seconds, self.erase_seconds / 8)

    @property
    def erase_step_seconds(self) -> float:
        return self.erase_seconds / 8

    @property
    def survey_seconds(self) -> float:
        return self.erase_seconds / 4

    @property
    def trash_ms(self) -> int:
        return int(self.erase_seconds * 1000 / 2)

    @property
    def seed_seconds(self) -> float:
        return self.erase_seconds / 2

"""Settings that every server role shares. Each role adds its own in a subclass."""

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class EnvSettings(BaseSettings):
    """Reads each field from `CELLQ_<NAME>`."""

    model_config = SettingsConfigDict(env_prefix="CELLQ_", env_ignore_empty=True, hide_input_in_errors=True)


class TransactionSettings(EnvSettings):
    """A direct client reads this too."""

    # How long a transaction of memories may go unused before it is rolled back.
    transaction_seconds: float = Field(default=900, gt=0, le=30 * 86_400)

    @property
    def transaction_ms(self) -> int:
        return int(1000 * self.transaction_seconds)


class Settings(TransactionSettings):
    redis_url: str = Field("redis://127.0.0.1:6379", repr=False)
    request_seconds: float = Field(20, gt=0)
    log_level: str = Field("info", pattern="^(debug|info|warning|error)$")

"""The server's settings. Each is also an `EINFOLD_*` environment variable."""

import re
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from einfold.errors import LimitError, OptionError
from einfold.executor.host import memory_bytes
from einfold.planner.render import format_bytes, format_count
from einfold.schemas.text import NESTING

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_PORT = 8000
_SCHEDULER = re.compile(r"(\w+://)?[^\s/]+:\d{1,5}")
_TOKEN = re.compile(r"\s*([^\s:]+):([!-~]+)\s*")


class ServerLimits(BaseSettings):
    """What the server admits. `/v1/capabilities` reports these, and docs/operating.md explains."""

    max_body_bytes: ByteSize = ByteSize(64 * 2**30)
    max_json_bytes: ByteSize = ByteSize(128 * 2**20)
    max_header_bytes: ByteSize = ByteSize(16 * 2**20)
    max_nesting: Annotated[int, Field(ge=4, le=200)] = NESTING
    max_equation_length: PositiveInt = 1_000_000
    max_operands: PositiveInt = 20_000
    max_program_steps: PositiveInt = 100_000
    max_exhaustive_operands: PositiveInt = 12
    max_search_seconds: Positive = 30
    max_multiply_adds: Positive = 1e13
    max_job_multiply_adds: Positive = 1e19
    max_memory_bytes: ByteSize = ByteSize(0)
    """Zero stands for a share of the machine, as it does for `max_cache_bytes`."""
    max_cache_bytes: ByteSize = ByteSize(0)
    max_storage_bytes: ByteSize = ByteSize(256 * 2**30)
    max_stored_files: PositiveInt = 100_000
    max_requests: PositiveInt = 256
    max_running: PositiveInt = 4
    max_wait_seconds: Positive = 30
    max_stall_seconds: Positive = 60
    max_queued_jobs: PositiveInt = 1_000
    max_running_jobs: PositiveInt = 1
    max_job_attempts: PositiveInt = 3
    checkpoint_seconds: Positive = 8
    job_expiry_seconds: Positive = 7 * 24 * 3600

    def require(self, limit: str, amount: int, subject: str, advice: str = "") -> None:
        """Raise if `amount` is past the setting named `limit`. `subject` has a {} for it."""
        most = getattr(self, limit)
        if amount > most:
            spell = format_bytes if limit.endswith("_bytes") else format_count
            raise LimitError(
                f"{subject.format(spell(amount))}, past {limit}={spell(int(most))}{advice}", limit
            )


class Settings(ServerLimits):
    """The limits, and where and for whom the server runs."""

    model_config = SettingsConfigDict(env_prefix="EINFOLD_")

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = _PORT
    data_dir: Path = Path("einfold-data")
    backend: Literal["auto", "numpy", "cpu", "cuda"] = "cpu"
    cluster: str | None = None
    """The address of a Dask scheduler, for jobs that have slices."""
    tokens: Annotated[list[tuple[str, SecretStr]], NoDecode] = []
    """Owners and their secrets. An owner may have several."""
    allow_anonymous: bool = False
    allowed_hosts: Annotated[list[str], NoDecode] = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    shutdown_seconds: NonNegativeInt = 30
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    """None if the certificate's file has the key too."""

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any) -> Any:
        """Ignore the tcp://address:port that Kubernetes sets for a service named einfold. That is
        where others reach the service, and not where to listen."""
        return _PORT if isinstance(port, str) and port.startswith("tcp://") else port

    @field_validator("backend")
    @classmethod
    def _where_operands_arrive(cls, backend: str) -> str:
        return "cpu" if backend == "auto" else backend

    @field_validator("cluster")
    @classmethod
    def _require_dask(cls, address: str | None) -> str | None:
        if not address:
            return None
        if not find_spec("distributed"):
            raise ValueError("a cluster needs Dask: in einfold's clone, run pip install '.[dask]'")
        if not _SCHEDULER.fullmatch(address):
            raise ValueError("give the scheduler's address, such as tcp://scheduler:8786")
        return address

    @field_validator("tokens", mode="before")
    @classmethod
    def _read_tokens(cls, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        matches = [_TOKEN.fullmatch(entry) for entry in text.split(",")]
        if None in matches:  # An empty value too: it must not turn the tokens off unnoticed.
            raise ValueError(f"entry {matches.index(None) + 1} is not owner:secret")
        tokens = [match.groups() for match in matches if match]
        if len({secret for _, secret in tokens}) < len(tokens):
            raise ValueError("two entries have the same secret")
        return tokens

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _read_hosts(cls, text: Any) -> Any:
        return text.lower().replace(",", " ").split() if isinstance(text, str) else text

    @model_validator(mode="after")
    def _require_certificate_with_key(self) -> Self:
        if self.tls_key and not self.tls_certificate:
            raise ValueError("a TLS key needs its certificate: set EINFOLD_TLS_CERTIFICATE too")
        return self

    @model_validator(mode="after")
    def _require_loopback_or_tokens(self) -> Self:
        if not (self.tokens or self.allow_anonymous or is_loopback(self.host)):
            raise ValueError(
                f"anyone who reaches {self.host} could use the server: "
                "set EINFOLD_TOKENS=owner:secret, or else EINFOLD_ALLOW_ANONYMOUS=true"
            )
        return self


def read_settings(**given: Any) -> Settings:
    """The settings from the arguments, or else from the environment. An error never repeats a
    value, which may be a secret."""
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        variable = "".join(f"EINFOLD_{name}: ".upper() for name in first["loc"][:1])
        raise OptionError(variable + first["msg"].removeprefix("Value error, ")) from None


def fit_to_machine(settings: Settings, device_bytes: int) -> Settings:
    """Fill in the memory budgets: half for work and a quarter for resident tensors.

    The rest is for the interpreters, the page cache and what allocators hold back.
    """
    available = min(memory_bytes(), device_bytes)
    budgets = {
        "max_memory_bytes": settings.max_memory_bytes or ByteSize(available // 2),
        "max_cache_bytes": settings.max_cache_bytes or ByteSize(available // 4),
    }
    return settings.model_copy(update=budgets)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

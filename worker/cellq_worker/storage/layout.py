"""Where things are in the bucket. No name holds a user's text. A name that ends in `/` is a prefix."""

CLUSTER = "cluster.json"
# In a bucket of snapshots, and in one that a snapshot is being restored into.
ARCHIVE, RESTORING = "snapshots.json", "restoring"
KEYS = "keys/"
REVOKED = "revoked/"
PULSES = "pulses/"


def pulse(number: int) -> str:
    return f"{PULSES}{number:012d}"


def shard_root(shard: int) -> str:
    return f"shards/{shard}/"


def claims(shard: int) -> str:
    return f"shards/{shard}/claims/"


def claim(shard: int, epoch: int) -> str:
    # Padded, so that a listing can start above an epoch.
    return f"shards/{shard}/claims/{epoch:010d}"


def losses(shard: int) -> str:
    return f"shards/{shard}/losses/"


def founded(shard: int) -> str:
    """Written after the shard's first catalog, so that a lost catalog is not taken for an empty shard."""
    return f"shards/{shard}/founded"


def catalog(shard: int, epoch: int) -> str:
    return f"shards/{shard}/{epoch:010d}/"


def segments(shard: int) -> str:
    return f"shards/{shard}/index/"


def segment(shard: int, epoch: int, serial: int, digest: str) -> str:
    return f"shards/{shard}/index/{epoch}.{serial}.{digest}"


def segment_epoch(path: str) -> int | None:
    """None for an object that is not ours."""
    epoch = last_part(path).partition(".")[0]
    return int(epoch) if epoch.isdecimal() else None


def replicas(shard: int) -> str:
    return f"cells/{shard}/"


def replica(shard: int, name: str, epoch: int, serial: int) -> str:
    return f"cells/{shard}/{name}.{epoch}.{serial}/"


def parse_replica(prefix: str) -> tuple[str, int, int] | None:
    """A replica's cell name, epoch and serial, or None for a prefix that is not ours."""
    match last_part(prefix).split("."):
        case [name, epoch, serial] if epoch.isdecimal() and serial.isdecimal():
            return name, int(epoch), int(serial)
    return None


def seeds(shard: int) -> str:
    return f"seeds/{shard}/"


def seed_part(shard: int, name: str, part: str) -> str:
    """A part is found only through its cell's name, so no cell can use another's seed."""
    return f"seeds/{shard}/{name}.{part}"


def highest_number(paths: list[str]) -> int:
    """Of numbered objects, such as claims and pulses; or 0."""
    return max((int(part) for part in map(last_part, paths) if part.isdecimal()), default=0)


def last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]

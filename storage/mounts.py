"""Which file system a path is on."""

import re
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")

# WAL mode needs shared memory and locks that every process sees alike, which these do not promise.
_NETWORK_TYPES = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afs|ceph|lustre|gpfs|beegfs|wekafs|glusterfs|panfs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|s3fs|gcsfuse|juicefs|rclone|mountpoint-s3)"
)


def network_file_system(path: Path) -> str | None:
    """Its type, if `path` is on one. None also where the system has no mount table."""
    try:
        lines = MOUNT_TABLE.read_text(errors="surrogateescape").split("\n")
    except OSError:
        return None
    path, deepest, found = path.resolve(), -1, ""
    for line in filter(None, lines):
        mount, _, source = line.partition(" - ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), mount.split(" ")[4]))
        if path.is_relative_to(point) and len(point.parts) >= deepest:  # a later mount covers an earlier
            deepest, found = len(point.parts), source.split(" ")[0]
    return found if _NETWORK_TYPES.fullmatch(found) else None

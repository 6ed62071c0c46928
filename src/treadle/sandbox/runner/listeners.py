"""Finds the listening sockets of the caller's network namespace, each by its inode number."""


def on_port(port: int) -> list[str]:
    found, ending = [], b":%04X" % port
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        try:
            with open(table, "rb", buffering=512) as rows:
                next(rows)
                for fields in map(bytes.split, rows):
                    if fields[3] != b"0A":  # Listening sockets come first, and the rest is slow to list.
                        break
                    if fields[1].endswith(ending):
                        found.append(fields[9].decode())
        except FileNotFoundError:
            continue
    return found


def named(name: bytes) -> list[str]:
    """The Unix sockets whose address is `name`, or ends in it as a path."""
    with open("/proc/net/unix", "rb") as rows:
        listening = (row.rstrip(b"\n").split(None, 7) for row in rows if b" 00010000 " in row)
        return [fields[6].decode() for fields in listening if name in (fields[-1], fields[-1].rpartition(b"/")[2])]

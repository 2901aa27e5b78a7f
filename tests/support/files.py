"""Damaging and inspecting the files of an index."""

import os


def zero_second_half(path):
    """Overwrite it in place, and keep its size and modification time."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2)
        file.write(bytes(stat.st_size - stat.st_size // 2))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def find_files_containing(directory, text):
    files = (path for path in directory.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(directory)) for path in files if text.encode() in path.read_bytes())

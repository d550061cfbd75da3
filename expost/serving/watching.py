"""Detect changes to files, and whether a change was atomic."""

import ctypes
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# From inotify(7).
IN_MODIFY, IN_MOVED_TO, IN_CREATE, IN_Q_OVERFLOW = 0x2, 0x80, 0x100, 0x4000
EVENT_HEADER = struct.Struct("iIII")
READ_BYTES = 65_536


@dataclass(frozen=True)
class FileState:
    """One version of a file.

    Attributes:
        entry: The path with its directories resolved.
        target: The path with all symlinks resolved.
        signature: Inode, change time and size, or None if the file can't be reached.
        is_atomic: Whether a rename or a symlink swap installed this version.
    """

    entry: Path
    target: Path
    signature: tuple[int, int, int] | None
    is_atomic: bool


class FileWatcher:
    """Polls files. A new inode is no proof of a rename, so renames come from inotify."""

    def __init__(self) -> None:
        self._states: dict[Path, FileState] = {}
        self._swapped: dict[Path, object] = {}
        # By watch descriptor and file name: whether the last event was a rename.
        self._renamed: dict[tuple[int, bytes], bool] = {}
        self._descriptor = -1
        with suppress(OSError, AttributeError, TypeError):
            self._libc = ctypes.CDLL(None)
            self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def poll(self, path: Path) -> FileState:
        """Return the current state of `path`. Only changes after its first poll can be atomic."""
        entry = Path(os.path.realpath(path.parent), path.name)
        target = Path(os.path.realpath(path))
        signature, is_renamed = None, False
        with suppress(OSError):
            status = target.stat()
            signature = status.st_ino, status.st_ctime_ns, status.st_size
            # Without inotify: a rename advances the change time and not the modification time.
            is_renamed = status.st_ctime_ns > status.st_mtime_ns
        previous = self._states.get(path)
        if previous and target not in (previous.target, previous.entry):
            self._swapped[path] = target, signature
        if self._descriptor >= 0:
            self._add_watch(entry)
            watch = self._add_watch(target)
            self._read_events()
            is_renamed = self._renamed[watch]
        elif previous and signature == previous.signature:
            is_renamed = previous.is_atomic
        elif not (previous and previous.signature and signature):
            is_renamed = False
        else:
            is_renamed &= signature[0] != previous.signature[0]
        is_atomic = is_renamed or self._swapped.get(path) == (target, signature)
        self._states[path] = FileState(entry, target, signature, is_atomic)
        return self._states[path]

    def close(self) -> None:
        """Release the inotify instance."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _add_watch(self, path: Path) -> tuple[int, bytes]:
        mask = IN_MODIFY | IN_MOVED_TO | IN_CREATE
        descriptor = self._libc.inotify_add_watch(self._descriptor, bytes(path.parent), mask)
        watch = descriptor, os.fsencode(path.name)
        self._renamed.setdefault(watch, False)
        return watch

    def _read_events(self) -> None:
        with suppress(BlockingIOError):
            while events := os.read(self._descriptor, READ_BYTES):
                offset = 0
                while offset < len(events):
                    descriptor, mask, _, name_size = EVENT_HEADER.unpack_from(events, offset)
                    offset += EVENT_HEADER.size + name_size
                    watch = descriptor, events[offset - name_size : offset].rstrip(b"\0")
                    if mask & IN_Q_OVERFLOW:
                        self._renamed = dict.fromkeys(self._renamed, False)
                    elif watch in self._renamed:
                        self._renamed[watch] = bool(mask & IN_MOVED_TO)

"""Files on a local disk or in a bucket. Every failure is an OSError, and only FileNotFoundError means absent.

Local paths go through Python, which takes any name that the system does. The others go through `tf.io.gfile`, whose
`isdir` is never used: it answers False to any error.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

gfile = tf.io.gfile
PARTIAL = ".partial-"
EVENTS = "events.out.tfevents.*.trainer"  # The event files that this package writes.


class UnknownScheme(OSError):
    pass


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return str(Path(path).absolute()) if is_local(path) else path


def on_this_host() -> contextlib.AbstractContextManager[None]:
    """Pins file ops to this process's CPU. On a pod they would run asynchronously on a remote host, with its disk."""
    cpu = tf.DeviceSpec.from_string(tf.config.list_logical_devices("CPU")[0].name)
    if cpu.job is None:
        cpu = cpu.replace(job="localhost", replica=0, task=0)
    return tf.device(cpu.to_string())


@contextlib.contextmanager
def writing(path: str, outcome: str = "") -> Iterator[None]:
    """Turns any failure to write into one OSError with advice."""
    try:
        yield
    except UnknownScheme:
        raise
    except (OSError, tf.errors.OpError) as error:
        raise OSError(
            f"Cannot write to {path}: {getattr(error, 'message', error)}. {outcome}"
            "Free some space, fix the permissions, or choose another run_dir."
        ) from error


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    scheme = path.partition("://")[0]
    if not is_local(path) and scheme not in tf.io.gfile.get_registered_schemes():
        raise UnknownScheme(
            f"This TensorFlow has no file system for the scheme {scheme}://. Use a local or a mounted folder, or a "
            "gs:// address, or first import a plugin that adds the scheme, such as tensorflow_io."
        )
    try:
        yield
    except (NotADirectoryError, tf.errors.NotFoundError) as error:
        raise FileNotFoundError(f"{path} does not exist") from error
    except tf.errors.OpError as error:
        raise OSError(f"Cannot reach {path}: {error.message}") from error


def size(path: str) -> int:
    with _as_os_errors(path):
        if is_local(path):
            return os.path.getsize(path)
        return gfile.stat(path).length


def exists(path: str) -> bool:
    """Also true for a dangling symlink."""
    if is_local(path) and os.path.islink(path):
        return True
    try:
        size(path)
    except FileNotFoundError:
        return False
    return True


def identity(folder: str) -> tuple[int, int] | None:
    """Device and inode, which tell a folder from a later one at its path. None if it is absent, or in a bucket."""
    if not is_local(folder):
        return None
    try:
        status = os.stat(folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def entries(folder: str) -> list[str]:
    """The sorted names in a folder; empty if the folder does not exist."""
    if is_local(folder):
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
    try:
        with _as_os_errors(folder):
            return sorted({name.rstrip("/") for name in gfile.listdir(folder)})
    except FileNotFoundError as error:
        if _is_remote_folder(folder):  # listdir starts with isdir, so it reports any error as "not found".
            raise OSError(f"Cannot list {folder}, though it exists. Try again.") from error
        return []


def _is_remote_folder(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError), _as_os_errors(path):
        return gfile.stat(path).is_directory
    return False


def read(path: str) -> bytes:
    with _as_os_errors(path):
        if is_local(path):
            return Path(path).read_bytes()
        with gfile.GFile(path, "rb") as file:
            return file.read()


def make_folder(path: str) -> None:
    if is_local(path):
        os.makedirs(path, exist_ok=True)
        return
    with _as_os_errors(path):
        gfile.makedirs(path)


def sync(path: str) -> None:
    """Fsyncs a local file or folder."""
    if is_local(path) and sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def copy(source: str, target: str) -> None:
    with _as_os_errors(target):
        gfile.copy(source, target, overwrite=True)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a local scratch path with the same extension. The file or folder made there then appears at `path`.

    A file appears whole. So does a local folder, unless the old one has files that the new one lacks: those
    stay, and the new files arrive one by one.
    """
    folder, name = os.path.split(os.path.realpath(path) if os.path.isdir(path) else absolute(path).rstrip("/"))
    make_folder(folder)
    if not is_local(path):
        with tempfile.TemporaryDirectory() as scratch_folder:
            scratch = os.path.join(scratch_folder, name)
            yield scratch
            for file in _files_under(scratch):
                target = os.path.join(folder, name) + file
                if file:
                    make_folder(os.path.dirname(target))
                copy(scratch + file, target)  # An object in a bucket appears whole.
        return
    scratch = os.path.join(folder, PARTIAL + name)
    remove(scratch)
    try:
        yield scratch
        for file in _files_under(scratch):
            sync(scratch + file)
        (_put_folder if os.path.isdir(scratch) else os.replace)(scratch, os.path.join(folder, name))
        sync(folder)
    finally:
        remove(scratch)


def _files_under(path: str) -> Iterator[str]:
    """Each file under a local path, as a suffix to append to it. Yields "" if the path is itself a file."""
    if not _is_folder(path):
        yield ""
        return
    for name in _deepest_first(path):
        yield from (os.sep + name + rest for rest in _files_under(os.path.join(path, name)))


def _deepest_first(folder: str) -> list[str]:
    """Lists subfolders first, so that a server watching for saved_model.pb finds the variables already there."""
    return sorted(entries(folder), key=lambda name: not _is_folder(os.path.join(folder, name)))


def _put_folder(new: str, target: str) -> None:
    old = f"{new}.old"
    remove(old)
    if not exists(target) or all(file and exists(new + file) for file in _files_under(target)):
        with contextlib.suppress(OSError):  # A mounted bucket cannot rename a folder.
            if exists(target):
                os.rename(target, old)
            os.rename(new, target)
    if exists(new):
        move(new, target)
    remove(old)


def write(path: str, text: str) -> None:
    """Replaces a small file atomically."""
    with replacing(path) as scratch:
        Path(scratch).write_bytes(text.encode())


def touch(path: str) -> None:
    """Makes an empty file. Having no contents to lose, it needs no sync of its own."""
    if is_local(path):
        make_folder(os.path.dirname(path))
        Path(path).touch()
    else:
        write(path, "")


def _is_folder(path: str) -> bool:
    if is_local(path):
        return os.path.isdir(path) and not os.path.islink(path)
    return _is_remote_folder(path)


def remove(path: str) -> None:
    """Removes a file or a folder, if there is one."""
    if is_local(path) and not os.path.lexists(path):  # On a read-only disk the attempt would fail.
        return
    with contextlib.suppress(FileNotFoundError), _as_os_errors(path):
        if _is_folder(path):
            remover = shutil.rmtree if is_local(path) else gfile.rmtree
        else:
            remover = os.remove if is_local(path) else gfile.remove
        remover(path)


def move(source: str, target: str) -> None:
    """A folder goes file by file: a bucket cannot rename one, even where it is mounted to look local."""
    if _is_folder(source):
        make_folder(target)
        for name in _deepest_first(source):
            move(os.path.join(source, name), os.path.join(target, name))
        remove(source)
        return
    make_folder(os.path.dirname(target))
    rename = os.replace if is_local(source) else gfile.rename
    with _as_os_errors(source):
        rename(source, target)

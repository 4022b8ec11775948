"""A program that runs the command in its arguments, and ends all of its descendants unless told to spare them.

Its standard input is a lifeline. "." says that the output has been read: it then exits as the command does.
Anything else ends the tree, and so does the pipe's closing, which also happens when the caller is killed.
The first argument, unless it is 0, is the number of processes and threads at which it ends the tree by itself.
"""

import os
import select
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36
TOO_MANY_PROCESSES = 10
"""The signal by which it then dies, which is SIGUSR1 on Linux."""


def adopt_orphans() -> None:
    """On Linux, descendants that leave their session and lose their parent still come back to this process."""
    if sys.platform == "linux":
        try:
            import ctypes
        except ImportError:
            return
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def processes() -> dict[int, list[tuple[int, int]]]:
    """The id and the number of threads of each process, by its parent."""
    found: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                fields = stat.read().rpartition(b")")[2].split()
            found.setdefault(int(fields[1]), []).append((int(name), int(fields[17])))
        except (OSError, IndexError):
            continue
    return found


def children() -> list[int]:
    return [child for child, _ in processes().get(os.getpid(), ())]


def size_of_tree() -> int:
    by_parent = processes()
    tree = by_parent.pop(os.getpid(), [])
    for process, _ in tree:
        tree += by_parent.pop(process, [])
    return sum(threads for _, threads in tree)


def is_told(seconds: float, command: int, max_processes: int) -> bool:
    """Wait so long for a word from the caller."""
    if select.select([0], [], [], seconds)[0]:
        return True
    if max_processes and size_of_tree() > max_processes:
        end_tree(command)
        os.kill(os.getpid(), TOO_MANY_PROCESSES)
    return False


def end_tree(command: int) -> None:
    try:  # noqa: SIM105 - importing contextlib would slow every start
        os.killpg(command, signal.SIGKILL)
    except OSError:
        pass
    while killed := [child for child in children() if kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def kill(child: int) -> bool:
    try:
        os.kill(child, signal.SIGKILL)
    except PermissionError:  # The process runs as another user.
        return False
    return True


def exit_like(status: int) -> None:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def main(max_processes: int, arguments: list[str]) -> None:
    adopt_orphans()
    try:
        command = os.posix_spawnp(
            arguments[0],
            arguments,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except OSError as error:
        print(f"{arguments[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
    os.close(1)
    os.close(2)
    while max_processes and not is_told(0.05, command, max_processes):
        pass
    if os.read(0, 1) == b".":
        while not is_told(0.002, command, max_processes):
            ended, status = os.waitpid(command, os.WNOHANG)
            if ended:
                exit_like(status)
    end_tree(command)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

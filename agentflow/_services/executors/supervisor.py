"""A program that runs the command in its arguments, and ends all of its descendants unless told to spare them.

Its standard input is a lifeline. "." says that the output has been read: it then exits as the command does.
Anything else ends the tree, and so does the pipe's closing, which also happens when the caller is killed.
"""

import os
import select
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, descendants that leave their session and lose their parent still come back to this process."""
    if sys.platform == "linux":
        try:
            import ctypes
        except ImportError:
            return
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if parent == os.getpid():
            found.append(int(name))
    return found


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
    except PermissionError:  # it runs as another user
        return False
    return True


def exit_like(status: int) -> None:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def main(arguments: list[str]) -> None:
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
    if os.read(0, 1) == b".":
        while not select.select([0], [], [], 0.002)[0]:
            ended, status = os.waitpid(command, os.WNOHANG)
            if ended:
                exit_like(status)
    end_tree(command)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])

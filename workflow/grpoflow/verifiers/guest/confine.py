"""The limits that a process puts on itself, for good, before it runs anyone's code."""

import __future__

import ctypes
import errno
import json
import math
import os
import random
import resource
import signal
import struct
import sys
from types import CodeType
from typing import Any

OUTPUT_BYTES = 16 << 20

# A machine's column in the table below, and the number by which seccomp knows it.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# fmt: off
_FORBIDDEN: dict[str, tuple[int, int | None]] = {
    # New processes. RLIMIT_NPROC does not bind root.
    "fork": (57, None), "vfork": (58, None), "clone": (56, 220), "clone3": (435, 435),
    "execve": (59, 221), "execveat": (322, 281),
    # Memory and disk that the limits do not count.
    "memfd_create": (319, 279), "memfd_secret": (447, 447), "shmget": (29, 194), "msgget": (68, 186),
    "semget": (64, 190), "mq_open": (240, 180), "fallocate": (285, 47), "sendmsg": (46, 211), "sendmmsg": (307, 269),
    # Lifting the limits.
    "setrlimit": (160, 164), "prlimit64": (302, 261), "prctl": (157, 167), "unshare": (272, 97), "setns": (308, 268),
    "mount": (165, 40), "io_uring_setup": (425, 425), "bpf": (321, 280),
    # Other processes, the network and the user's keys.
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "pidfd_open": (434, 434), "ptrace": (101, 117),
    "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "socket": (41, 198),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
}
# fmt: on
_SET_PDEATHSIG, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _MODE_FILTER = 1, 22, 38, 2
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _DENY, _X32_CALLS = 0x7FFF0000, 0x00050000 | errno.EPERM, 0x40000000


def enter() -> tuple[dict[str, Any], int]:
    """Read the job, take on its limits and say so. Returns it, and the descriptor that leads to the parent."""
    job = json.load(sys.stdin)
    parent = os.dup(1)
    os.dup2(2, 1)
    limits = {
        resource.RLIMIT_CPU: math.ceil(job["seconds"]) + 1,  # for code that stops the timer
        resource.RLIMIT_FSIZE: OUTPUT_BYTES,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_NPROC: 0,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_AS: job["memory_mb"] << 20,
    }
    for kind, wanted in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling),) * 2)
    if sys.platform == "linux":
        _forbid_calls()
    try:
        bytes(8 << 20)
    except MemoryError:
        sys.exit(f"a memory_mb of {job['memory_mb']} leaves Python no room")
    random.seed(0)
    os.write(parent, b"ready\n")
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])
    return job, parent


def compiled(source: str) -> CodeType:
    """Annotations are not evaluated, since starter code names types such as `List` that a contest site imports."""
    code: CodeType = compile(source, "solution.py", "exec", __future__.annotations.compiler_flag)
    return code


def _forbid_calls() -> None:
    """Die with the parent, and install a seccomp filter."""
    if (machine := os.uname().machine) not in _MACHINES:
        sys.exit(f"the limit on processes is written for {' and '.join(_MACHINES)}, not {machine}")
    column, architecture = _MACHINES[machine]
    deny = (_RETURN, 0, 0, _DENY)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), deny]
    steps += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_CALLS), deny]
    for numbers in _FORBIDDEN.values():
        if (number := numbers[column]) is not None:
            steps += [(_IF_EQUAL, 0, 1, number), deny]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    for call in (
        (_SET_PDEATHSIG, signal.SIGKILL, 0),
        (_SET_NO_NEW_PRIVS, 1, 0),
        (_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program)),
    ):
        if prctl(*call, 0, 0):
            sys.exit(f"the kernel refused a seccomp filter: {os.strerror(ctypes.get_errno())}")

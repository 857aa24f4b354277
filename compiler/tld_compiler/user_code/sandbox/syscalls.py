"""Lists system calls by what they do, with their numbers on x86-64 and on AArch64.

A call that is not listed counts as a volatile read.
"""

import enum
import os
from typing import NamedTuple

# By machine: its column in the tables below, and its `AUDIT_ARCH` constant
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_COLUMN, AUDIT_ARCH = _ARCHITECTURES.get(os.uname().machine, (0, 0))


class Effect(enum.Enum):
    """Says what a system call does, and so which of the observer's handlers gets it."""

    OPEN = enum.auto()
    STAT = enum.auto()
    LSTAT = enum.auto()
    ACCESS = enum.auto()
    LIST = enum.auto()
    ASK_CWD = enum.auto()
    ASK_MACHINE = enum.auto()
    ASK_CORES = enum.auto()
    CHOOSE_CORES = enum.auto()
    CHANGE = enum.auto()
    CHANGE_STATUS = enum.auto()  # Landlock does not cover these
    EXECUTE = enum.auto()
    SIGNAL = enum.auto()
    HANDLE_SIGNAL = enum.auto()
    SOCKET = enum.auto()
    CONNECT = enum.auto()
    SEND = enum.auto()
    UNSUPPORTED = enum.auto()  # these hide their arguments, and their callers have fallbacks


class PathArgument(NamedTuple):
    """The argument indices of a folder's descriptor and of a path. Either may be missing."""

    folder: int | None
    path: int | None


class Syscall(NamedTuple):
    """Describes a watched system call, and where its paths and flags are among its arguments."""

    name: str
    effect: Effect
    paths: tuple[PathArgument, ...] = ()
    flags: int | None = None  # the index of that argument


_FIRST, _SECOND = PathArgument(None, 0), PathArgument(None, 1)
_AT, _THEN_AT, _DESCRIPTOR = PathArgument(0, 1), PathArgument(2, 3), PathArgument(0, None)

_WATCHED: list[tuple[tuple[int, int | None], Syscall]] = [
    ((2, None), Syscall("open", Effect.OPEN, (_FIRST,), flags=1)),
    ((257, 56), Syscall("openat", Effect.OPEN, (_AT,), flags=2)),
    ((4, None), Syscall("stat", Effect.STAT, (_FIRST,))),
    ((262, 79), Syscall("newfstatat", Effect.STAT, (_AT,), flags=3)),
    ((332, 291), Syscall("statx", Effect.STAT, (_AT,), flags=2)),
    ((191, 8), Syscall("getxattr", Effect.STAT, (_FIRST,))),
    ((194, 11), Syscall("listxattr", Effect.STAT, (_FIRST,))),
    ((80, 49), Syscall("chdir", Effect.STAT, (_FIRST,))),
    ((6, None), Syscall("lstat", Effect.LSTAT, (_FIRST,))),
    ((89, None), Syscall("readlink", Effect.LSTAT, (_FIRST,))),
    ((267, 78), Syscall("readlinkat", Effect.LSTAT, (_AT,))),
    ((21, None), Syscall("access", Effect.ACCESS, (_FIRST,), flags=1)),
    ((269, 48), Syscall("faccessat", Effect.ACCESS, (_AT,), flags=2)),
    ((78, None), Syscall("getdents", Effect.LIST, (_DESCRIPTOR,))),
    ((217, 61), Syscall("getdents64", Effect.LIST, (_DESCRIPTOR,))),
    ((79, 17), Syscall("getcwd", Effect.ASK_CWD)),
    ((63, 160), Syscall("uname", Effect.ASK_MACHINE)),
    ((99, 179), Syscall("sysinfo", Effect.ASK_MACHINE)),
    ((204, 123), Syscall("sched_getaffinity", Effect.ASK_CORES)),
    ((203, 122), Syscall("sched_setaffinity", Effect.CHOOSE_CORES)),
    ((85, None), Syscall("creat", Effect.CHANGE, (_FIRST,))),
    ((76, 45), Syscall("truncate", Effect.CHANGE, (_FIRST,))),
    ((82, None), Syscall("rename", Effect.CHANGE, (_FIRST, _SECOND))),
    ((264, 38), Syscall("renameat", Effect.CHANGE, (_AT, _THEN_AT))),
    ((316, 276), Syscall("renameat2", Effect.CHANGE, (_AT, _THEN_AT))),
    ((83, None), Syscall("mkdir", Effect.CHANGE, (_FIRST,))),
    ((258, 34), Syscall("mkdirat", Effect.CHANGE, (_AT,))),
    ((84, None), Syscall("rmdir", Effect.CHANGE, (_FIRST,))),
    ((87, None), Syscall("unlink", Effect.CHANGE, (_FIRST,))),
    ((263, 35), Syscall("unlinkat", Effect.CHANGE, (_AT,))),
    ((86, None), Syscall("link", Effect.CHANGE, (_FIRST, _SECOND))),
    ((265, 37), Syscall("linkat", Effect.CHANGE, (_AT, _THEN_AT))),
    ((88, None), Syscall("symlink", Effect.CHANGE, (_SECOND,))),
    ((266, 36), Syscall("symlinkat", Effect.CHANGE, (PathArgument(1, 2),))),
    ((133, None), Syscall("mknod", Effect.CHANGE, (_FIRST,))),
    ((259, 33), Syscall("mknodat", Effect.CHANGE, (_AT,))),
    ((90, None), Syscall("chmod", Effect.CHANGE_STATUS, (_FIRST,))),
    ((91, 52), Syscall("fchmod", Effect.CHANGE_STATUS, (_DESCRIPTOR,))),
    ((268, 53), Syscall("fchmodat", Effect.CHANGE_STATUS, (_AT,))),
    ((452, 452), Syscall("fchmodat2", Effect.CHANGE_STATUS, (_AT,))),
    ((92, None), Syscall("chown", Effect.CHANGE_STATUS, (_FIRST,))),
    ((93, 55), Syscall("fchown", Effect.CHANGE_STATUS, (_DESCRIPTOR,))),
    ((94, None), Syscall("lchown", Effect.CHANGE_STATUS, (_FIRST,))),
    ((260, 54), Syscall("fchownat", Effect.CHANGE_STATUS, (_AT,))),
    ((132, None), Syscall("utime", Effect.CHANGE_STATUS, (_FIRST,))),
    ((235, None), Syscall("utimes", Effect.CHANGE_STATUS, (_FIRST,))),
    ((261, None), Syscall("futimesat", Effect.CHANGE_STATUS, (_AT,))),
    ((280, 88), Syscall("utimensat", Effect.CHANGE_STATUS, (_AT,))),
    ((188, 5), Syscall("setxattr", Effect.CHANGE_STATUS, (_FIRST,))),
    ((189, 6), Syscall("lsetxattr", Effect.CHANGE_STATUS, (_FIRST,))),
    ((190, 7), Syscall("fsetxattr", Effect.CHANGE_STATUS, (_DESCRIPTOR,))),
    ((197, 14), Syscall("removexattr", Effect.CHANGE_STATUS, (_FIRST,))),
    ((198, 15), Syscall("lremovexattr", Effect.CHANGE_STATUS, (_FIRST,))),
    ((199, 16), Syscall("fremovexattr", Effect.CHANGE_STATUS, (_DESCRIPTOR,))),
    ((59, 221), Syscall("execve", Effect.EXECUTE, (_FIRST,))),
    ((322, 281), Syscall("execveat", Effect.EXECUTE, (_AT,))),
    ((62, 129), Syscall("kill", Effect.SIGNAL)),
    ((13, 134), Syscall("rt_sigaction", Effect.HANDLE_SIGNAL)),
    ((41, 198), Syscall("socket", Effect.SOCKET)),
    ((42, 203), Syscall("connect", Effect.CONNECT)),
    ((49, 200), Syscall("bind", Effect.CONNECT)),
    ((44, 206), Syscall("sendto", Effect.SEND)),
    ((425, 425), Syscall("io_uring_setup", Effect.UNSUPPORTED)),
    ((437, 437), Syscall("openat2", Effect.UNSUPPORTED)),
    ((439, 439), Syscall("faccessat2", Effect.UNSUPPORTED)),
]

# These reach only the process itself, descriptors that it has, the clock and random numbers.
# Each entry is `name:x86-64:AArch64`.
_HARMLESS = """
    read:0:63 write:1:64 close:3:57 fstat:5:80 poll:7: lseek:8:62 mmap:9:222 mprotect:10:226
    munmap:11:215 brk:12:214 rt_sigprocmask:14:135 rt_sigreturn:15:139
    ioctl:16:29 pread64:17:67 pwrite64:18:68 readv:19:65 writev:20:66 pipe:22: select:23:
    sched_yield:24:124 mremap:25:216 msync:26:227 mincore:27:232 madvise:28:233 dup:32:23 dup2:33:
    pause:34: nanosleep:35:101 getitimer:36:102 alarm:37: setitimer:38:103 getpid:39:172
    sendfile:40:71 recvfrom:45:207 sendmsg:46:211 recvmsg:47:212 shutdown:48:210 getsockname:51:204
    getpeername:52:205 socketpair:53:199 setsockopt:54:208 getsockopt:55:209 clone:56:220 fork:57:
    vfork:58: exit:60:93 wait4:61:260 fcntl:72:25 flock:73:32 fsync:74:82 fdatasync:75:83
    ftruncate:77:46 fchdir:81:50 umask:95:166 gettimeofday:96:169 getrlimit:97:163 getrusage:98:165
    times:100:153 getuid:102:174 getgid:104:176 geteuid:107:175 getegid:108:177 setpgid:109:154
    getppid:110:173 getpgrp:111: setsid:112:157 getpgid:121:155 rt_sigtimedwait:128:137
    rt_sigsuspend:130:133 sigaltstack:131:132 sched_getparam:143:121 sched_getscheduler:145:120
    sched_get_priority_max:146:125 sched_get_priority_min:147:126 mlock:149:228 munlock:150:229
    prctl:157:167 arch_prctl:158: setrlimit:160:164 gettid:186:178 time:201: futex:202:98
    set_tid_address:218:96 restart_syscall:219:128 fadvise64:221:223
    clock_gettime:228:113 clock_getres:229:114 clock_nanosleep:230:115 exit_group:231:94
    epoll_wait:232: epoll_ctl:233:21 tgkill:234:131 mbind:237:235 set_mempolicy:238:237
    get_mempolicy:239:236 waitid:247:95 pselect6:270:72 ppoll:271:73 set_robust_list:273:99
    epoll_pwait:281:22 fallocate:285:47 eventfd2:290:19 epoll_create1:291:20 dup3:292:24
    pipe2:293:59 preadv:295:69 pwritev:296:70 prlimit64:302:261 getcpu:309:168 getrandom:318:278
    memfd_create:319:279 membarrier:324:283 copy_file_range:326:285 preadv2:327:286
    pwritev2:328:287 rseq:334:293 clone3:435:435 close_range:436:436
"""

WATCHED = {number: call for numbers, call in _WATCHED if (number := numbers[_COLUMN]) is not None}
HARMLESS = {
    name: int(numbers[_COLUMN])
    for name, *numbers in (entry.split(":") for entry in _HARMLESS.split())
    if numbers[_COLUMN]
}
SECCOMP = (317, 277)[_COLUMN]

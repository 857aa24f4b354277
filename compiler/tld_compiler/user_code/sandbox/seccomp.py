"""Builds two seccomp filters: one hands system calls to an observer, and one works without any."""

import ctypes
import errno
import os
import socket
import struct
from functools import cache

from tld_compiler.user_code.sandbox import syscalls
from tld_compiler.user_code.sandbox.syscalls import Effect, Syscall

# As `dir_fd`, this marks a call as tld's own, which the filters let through. Linux ignores that
# argument when the path is absolute.
OWN_CALL = 0x7D1D_0000
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_ALLOW, _NOTIFY, _ERRNO = 0x7FFF_0000, 0x7FC0_0000, 0x0005_0000
_REFUSE, _UNSUPPORTED = _ERRNO | errno.EACCES, _ERRNO | errno.ENOSYS
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_SET_MODE_FILTER = 1
_KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLE = 1 << 2, 1 << 3, 1 << 5
_PR_SET_NO_NEW_PRIVS = 38
_AT_EMPTY_PATH = 0x1000

_libc = ctypes.CDLL(None, use_errno=True)

_Instruction = tuple[int, int, int, int]  # the operation, two jumps, the operand
_Program = list[_Instruction]


def forbid_new_privileges() -> None:
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def hand_to_observer() -> int:
    """Installs the observing filter. Returns the listener, on which calls wait for an answer."""
    flags = _NEW_LISTENER | _KEEP_SPECULATION
    try:  # A signal then cannot take a call away from under the observer.
        return _install(observing_filter(), flags | _WAIT_KILLABLE)
    except OSError:  # before Linux 5.19
        return _install(observing_filter(), flags)


def refuse(writes: bool) -> None:
    """Refuses the network and changes of status, and with `writes` every change to a file."""
    rules = {number: _refusing(call, writes) for number, call in syscalls.WATCHED.items()}
    _install(_assembled(rules, _ALLOW), 0)


@cache
def observing_filter() -> bytes:
    """Returns the BPF program that notifies the observer of all but the harmless calls."""
    rules = {number: _return(_ALLOW) for number in syscalls.HARMLESS.values()}
    rules |= {number: _observing(call) for number, call in syscalls.WATCHED.items()}
    return _assembled(rules, _NOTIFY)


def _observing(call: Syscall) -> _Program:
    if call.effect == Effect.UNSUPPORTED:
        return _return(_UNSUPPORTED)
    exceptions = _exceptions(call) if call.effect != Effect.CHANGE else []
    if call.effect == Effect.STAT and call.flags is not None:
        exceptions += _allow_if(call.flags, _IF_ANY_BIT, _AT_EMPTY_PATH)  # of a file that is open
    return exceptions + _return(_NOTIFY)


def _refusing(call: Syscall, writes: bool) -> _Program:
    if call.effect == Effect.UNSUPPORTED:
        return _return(_UNSUPPORTED)
    if call.effect == Effect.OPEN and writes and call.flags is not None:
        is_read = [_argument(call.flags), (_IF_ANY_BIT, 1, 0, WRITE_FLAGS), *_return(_ALLOW)]
        return is_read + _exceptions(call) + _return(_REFUSE)
    always = (Effect.SOCKET, Effect.CONNECT, Effect.SEND, Effect.CHANGE_STATUS)
    if call.effect in always or (call.effect == Effect.CHANGE and writes):
        return _exceptions(call) + _return(_REFUSE)
    return []


def _exceptions(call: Syscall) -> _Program:
    """Returns instructions that allow a call's harmless forms, and tld's own calls."""
    if call.effect == Effect.SOCKET:
        return _allow_if(0, _IF_EQUAL, socket.AF_UNIX)  # the socket's family
    if call.effect == Effect.SEND:
        return _allow_if(5, _IF_EQUAL, 0)  # the length of its address is 0, so it names none
    if call.paths and call.paths[0].folder is not None:
        return _allow_if(call.paths[0].folder, _IF_EQUAL, OWN_CALL)
    return []


def _allow_if(argument: int, test: int, operand: int) -> _Program:
    return [_argument(argument), (test, 0, 1, operand), *_return(_ALLOW)]


def _argument(index: int) -> _Instruction:
    return (_LOAD, 0, 0, _ARGUMENTS + 8 * index)


def _return(action: int) -> _Program:
    return [(_RETURN, 0, 0, action)]


def _assembled(rules: dict[int, _Program], otherwise: int) -> bytes:
    """Returns a BPF program with a rule for each call number, and `otherwise` for the rest."""
    program = [(_LOAD, 0, 0, _ARCH), (_IF_EQUAL, 1, 0, syscalls.AUDIT_ARCH)]
    program += [*_return(_UNSUPPORTED), (_LOAD, 0, 0, _NUMBER)]
    for number, rule in rules.items():
        if rule:
            program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    program += _return(otherwise)
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)


def _install(program: bytes, flags: int) -> int:
    """Installs a filter on this process, or raises `OSError`."""
    if not syscalls.AUDIT_ARCH:
        raise OSError(errno.ENOSYS, f"tld has no table of system calls for {os.uname().machine}")
    forbid_new_privileges()
    code = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    result: int = _libc.syscall(syscalls.SECCOMP, _SET_MODE_FILTER, flags, description)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

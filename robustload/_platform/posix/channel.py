"""A channel over a Unix socket, which can carry file descriptors too."""

import array
import errno
import os
import socket

from robustload._platform.channel import Channel

_PER_WRITE = 64
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(4 * _PER_WRITE)
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_RECEIVE_FLAGS = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_TOO_MANY_FILES = "too many open files to receive a batch; raise `ulimit -n`"


class UnixChannel(Channel):
    """Descriptors arrive in order, and no later than the next message that is sent after them."""

    def _write(self, data: bytes | bytearray) -> int:
        try:
            if self.outgoing:
                return self._write_with_descriptors(data)
            return self.socket.send(data, _SEND_FLAGS)
        except OSError as error:  # macOS has its own words for a full socket, and for a closed one
            if error.errno in (errno.EMSGSIZE, errno.ENOBUFS):
                raise BlockingIOError from error
            if error.errno == errno.ENOTCONN:
                raise BrokenPipeError from error
            raise

    def _write_with_descriptors(self, data: bytes | bytearray) -> int:
        descriptors = array.array("i", list(self.outgoing)[:_PER_WRITE])
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)
        # One byte only, so that no message can overtake the descriptors that are still waiting.
        sent = self.socket.sendmsg([data[:1]], [rights], _SEND_FLAGS)
        for _ in descriptors:
            os.close(self.outgoing.popleft())
        return sent + (self._try_write(data[1:]) if len(data) > 1 else 0)

    def _read(self, into: memoryview) -> int:
        try:
            size, extras, flags, _ = self.socket.recvmsg_into(
                (into,), _DESCRIPTOR_SPACE, _RECEIVE_FLAGS
            )
        except OSError as error:
            if error.errno == errno.EMSGSIZE:  # where Linux sets MSG_CTRUNC
                raise OSError(errno.EMFILE, _TOO_MANY_FILES) from error
            raise
        for _, _, numbers in extras:
            for descriptor in array.array("i", numbers):
                self.incoming.append(descriptor)
                if not _RECEIVE_FLAGS:
                    os.set_inheritable(descriptor, False)
        if flags and flags & int(socket.MSG_CTRUNC):
            raise OSError(errno.EMFILE, _TOO_MANY_FILES)
        return size

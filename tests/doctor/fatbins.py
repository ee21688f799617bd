"""Builds small host files that hold GPU code, for machines without nvcc."""

import struct

from safetrain._doctor.binaries import Code


def elf(sections):
    names = b"\0.shstrtab\0" + b"".join(name + b"\0" for name in sections)
    body, headers = b"", [bytes(64)]
    for name, content in {b".shstrtab": names, **sections}.items():
        at = names.index(name + b"\0")
        headers.append(struct.pack("<IIQQQQ24x", at, 1, 0, 0, 64 + len(body), len(content)))
        body += content + bytes(-len(content) % 8)
    head = struct.pack("<4s2B10xHH20xQ10x3H", b"\x7fELF", 2, 1, 3, 62, 64 + len(body), 64, len(headers), 1)
    return head + body + b"".join(headers)


def pe(content):
    head = struct.pack("<2s58xI4sHH12xHH", b"MZ", 64, b"PE\0\0", 0x8664, 1, 0, 0)
    return head + struct.pack("<8s8xII16x", b".nv_fatb", len(content), 128) + content


def fatbin(names, kernels=True):
    entries = b""
    for code in map(Code.named, names.split()):
        body = b".version" if code.ptx else elf({b".text.kernel" if kernels else b".nv.info": b"code"})
        flags = {"": 0, "a": 1 << 20, "f": 1 << 21}[code.suffix]
        kind = 1 if code.ptx else 2
        entries += struct.pack("<HHIQ12xI8xQ16x", kind, 0x101, 64, len(body), code.architecture, flags) + body
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def extension(*units, links=b"libc10.so"):
    return elf({b".dynstr": links, b".nv_fatbin": bytes(8).join(map(fatbin, units))})

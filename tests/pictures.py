"""Small files of the kinds that tools return."""

import base64
import struct
import zlib

from kernel import Media


def png(width=40, height=30):
    """Only the header, which is all that the kernel reads."""
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + b"\x08\x02"
    return Media("image", "image/png", base64.b64encode(header + b"\xff\xfb" * 9).decode())


def pdf(pages, *, packed=False):
    objects = b"<</Type /Pages>>" + b"<</Type /Page /Parent 1 0 R>>" * pages
    if packed:
        objects = b"<</Type/ObjStm/N 9>>\nstream\n" + zlib.compress(objects) + b"\nendstream"
    return Media("document", "application/pdf", base64.b64encode(b"%PDF-1.5\n" + objects).decode())

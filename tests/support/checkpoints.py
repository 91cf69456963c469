"""Writes checkpoints in the containers of PyTorch and safetensors, without either library."""

import io
import json
import pickle
import zipfile


def create_zip_checkpoint(content, *other_entries):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("best/data.pkl", content)
        for name in other_entries:
            archive.writestr(name, b"")
    return stream.getvalue()


def pickle_classes(*names):
    """`names` are such as "models.yolo Detect". Loading the result would fail to import them."""
    opcodes = "".join("c{}\n{}\n".format(*name.split()) for name in names)
    return b"\x80\x02(" + opcodes.encode() + b"l."


def pickle_state(*keys):
    return pickle.dumps({"model": dict.fromkeys(keys)}, 2)


def create_legacy_checkpoint(content):
    headers = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    return b"".join(pickle.dumps(header, 2) for header in headers) + content + b"\xff" * 64


def create_safetensors(*keys):
    header = json.dumps({key: {"dtype": "F32", "shape": [0]} for key in keys}).encode()
    return len(header).to_bytes(8, "little") + header

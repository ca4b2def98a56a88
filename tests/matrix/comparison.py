"""Compares what a reader has loaded with what the writer has."""


def load(loader, model, flags=(), verb="Attached", **options):
    found = loader.load(model, flags, **options)
    assert found.status == 0, found.log[-8000:]
    assert f"{verb} " in found.log
    assert "simulated GPU:" not in found.log
    return found


def structure(found):
    """By path: the layout, the bytes, the first path with the same storage, and the access."""
    owners, described = {}, {}
    for path, tensor in sorted(found.tensors.items()):
        address = tensor["address"]
        access = [m.access for m in found.mappings if 0 <= address - m.address < m.size]
        owner = owners.setdefault(address, path) if address else None
        described[path] = tensor["layout"], tensor["bytes"], owner, access == ["read"]
    return described


def _differences(ours, theirs):
    pairs = {key: (ours.get(key, "absent"), theirs.get(key, "absent")) for key in {*ours, *theirs}}
    return {key: pair for key, pair in sorted(pairs.items()) if pair[0] != pair[1]}


def assert_alike(reader, writer):
    assert not _differences(structure(reader), structure(writer))
    assert not _differences(reader.values, writer.values)
    for path, (*_, is_read_only) in structure(reader).items():
        tensor = reader.tensors[path]
        if tensor["is_parameter"] and tensor["size"] > 8 and "cuda" in tensor["layout"]:
            assert is_read_only, path


def shared_bytes(found, prefix=""):
    paths = {
        o for p, (_, _, o, shared) in structure(found).items() if shared and p.startswith(prefix)
    }
    return sum(found.tensors[path]["size"] for path in paths)

"""Reading and rewriting the members of a zip archive in memory."""

import io
import json
import zipfile


def read_members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def transform_member(content, name, transform):
    members = read_members(content)
    return write_members(members | {name: transform(members[name])})


def update_json(content, /, **values):
    return json.dumps(json.loads(content) | values)


def rewrite_member(path, name, transform):
    path.write_bytes(transform_member(path.read_bytes(), name, transform))


def rewrite_skops_objects(path, nodes):
    """Replace the list of objects in `models.skops` with the schema nodes `nodes`."""

    def transform_models(content):
        return transform_member(content, "schema.json", lambda schema: update_json(schema, content=nodes))

    rewrite_member(path, "models.skops", transform_models)


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def iter_leaf_members(content, prefix=""):
    """Yield the name and the decompressed content of each member, and of each member of a nested archive."""
    for name, member in read_members(content).items():
        if name.endswith((".skops", ".npz")):
            yield from iter_leaf_members(member, f"{prefix}{name}/")
        else:
            yield prefix + name, member

"""The plain layout, in which a content is a file that can be edited."""

from sanning_anchor import export


def exported(store, tmp_path):
    export(store, folder := tmp_path / "plain")
    return folder


def edit(folder, old, new):
    (file,) = (each for each in folder.rglob("*") if each.is_file() and old in each.read_bytes())
    file.write_bytes(file.read_bytes().replace(old, new))

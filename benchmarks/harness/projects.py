"""Fills a project, with made-up files or with a copy of a real tree."""

import shutil
import subprocess

CODE = 'def f(x):\n    return {"a": x[0] < 1}\n'


def code(size):
    """About `size` bytes of source, with characters that JSON must escape."""
    return CODE * (size // len(CODE))


def generate(root, count, name, content):
    """Write `count` files and return their paths. `name` and `content` are functions of a file's number."""
    files = [root / name(number) for number in range(count)]
    for folder in {file.parent for file in files}:
        folder.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files):
        file.write_text(content(number))
    return files


def modules(root, count):
    """Python files of under a kilobyte, 50 to a folder."""
    return generate(root, count, lambda n: f"src/p{n // 50}/m{n}.py", lambda n: f"value_{n} = {n}\n" * 40)


def copy(tree, root, share=1.0):
    """Copy a real tree, or an even share of it, without its links and its history. Return the paths of the copies."""
    found = (file.relative_to(tree) for file in tree.rglob("*") if file.is_file() and not file.is_symlink())
    names = sorted(name for name in found if ".git" not in name.parts)[:: round(1 / share)]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tree / name, root / name)
    return [root / name for name in names]


def git(root, *words):
    settings = ("-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0")
    subprocess.run(["git", *settings, *words], cwd=root, check=True, capture_output=True)


def commit(root, *, packed=False):
    """Make it a repository with nothing uncommitted. A clone's objects are packed, and a young project's are loose."""
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "--allow-empty", "-qm", "Start")
    if packed:
        git(root, "repack", "-adq")

"""Reads Claude Code's settings, MCP servers and plugins, and finds its folders of Markdown."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, convert, json

from treadle.base.config.foreign.guards import read_hooks, rules_for, sandbox_rules
from treadle.base.config.foreign.setup import UNKNOWN, Place, Setup, home_of, machine_folder
from treadle.base.config.layers import Layer, letters_of
from treadle.base.config.mcp import ListedServer, as_text, parse_json, server_entry
from treadle.base.config.variables import filled
from treadle.kernel.messages import map_strings

SETTINGS, KINDS = ("settings.json", "settings.local.json"), ("skills", "commands", "agents", "rules")
OFF = {"enabled": False}
PLUGIN_PARTS = {"hooks": "hooks/hooks.json", "mcpServers": ".mcp.json"} | {kind: kind for kind in KINDS[:3]}
MODES = {"plan": {"profile": "plan"}, "dontask": {"approval": "never"}, "default": {}, "acceptedits": {}}


class _Servers(Struct, rename="camel"):
    """All that is decoded of `.claude.json`. The rest has sign-in tokens, and can be megabytes."""

    mcp_servers: dict[str, dict[str, Any]] = {}
    disabled_mcp_servers: list[str] = []
    disabled_mcpjson_servers: list[str] = []
    projects: dict[str, Raw] = {}


def read(setup: Setup) -> None:
    plugins: dict[str, Any] = {}
    machine = machine_folder()
    for file in (machine / "managed-settings.json", *sorted(machine.glob("managed-settings.d/*.json"))):
        _read_settings(setup, file, setup.workspace, plugins)
    managed_hooks = setup.layer.get("hooks", {})
    for folder, project in reversed(setup.folders("claude").items()):
        for name in SETTINGS:
            _read_settings(setup, folder / name, folder.parent if project else folder, plugins)
        setup.places[:0] = (Place(kind, folder / kind, project) for kind in KINDS)
        for name in sorted({*os.listdir(folder)} - {*SETTINGS, *KINDS, "hooks", "CLAUDE.md"}) if project else ():
            setup.note(folder, name, "Treadle does not read it")
    if setup.personal:
        _read_servers(setup, (home_of("claude") if os.getenv("CLAUDE_CONFIG_DIR") else Path.home()) / ".claude.json")
        for name in filter(plugins.get, plugins):
            _read_plugin(setup, name)
    if any("disableAllHooks" in things for (_, reason), things in setup.findings.items() if not reason):
        setup.layer["hooks"] = managed_hooks


def _read_settings(setup: Setup, file: Path, root: Path, plugins: dict[str, Any]) -> None:
    for key, value in setup.load(file, parse_json, "JSON").items():
        match letters_of(key), value:
            case "permissions", dict():
                for kind, entries in value.items():
                    for text in filter(None, entries if isinstance(entries, list) else [entries]):
                        _read_permission(setup, file, root, kind, str(text))
            case "sandbox", dict():
                _read_sandbox(setup, file, root, key, value)
            case "hooks", _:
                read_hooks(setup, file, value or {})
            case "env", dict():
                for name, text in value.items():
                    with setup.reading(file, f"env {name}") as use:
                        if name.startswith(("ANTHROPIC_", "CLAUDE_CODE_")):
                            raise ValueError("it sets up Claude Code itself")
                        use({"env": {name: as_text(text)}})
            case ("enabledplugins", dict()) | ("disableallhooks", True):
                with setup.reading(file, key) as use:
                    use({})
                    plugins |= {} if value is True else value
            case "disabledmcpjsonservers", list():
                _use_servers(setup, file, dict.fromkeys(map(str, value), OFF))
            case "allowmanagedmcpserversonly", True if file.is_relative_to(machine_folder()):
                setup.server_lists.managed_only = True
                setup.note(file, key, "")
            case "allowedmcpservers" | "deniedmcpservers", _ if value is not None:
                _read_server_list(setup, file, key, value)
            case _:
                _note_unknown(setup, file, key, value)


def _note_unknown(setup: Setup, file: Path, key: str, value: Any) -> None:
    name = letters_of(key)
    restricts = name == "permissions" or re.search("den(y|ied)|^allow(ed|managed)", f"{name}{value}")
    setup.note(file, key, guard=bool(value and restricts))


def _read_sandbox(setup: Setup, file: Path, root: Path, key: str, value: Any) -> None:
    """Read the deny lists in the table `sandbox`. The rest of it would loosen Treadle's own sandbox, or has no use."""
    kind = letters_of(key.rpartition(".")[2])
    if isinstance(value, dict):
        for name, inner in value.items():
            _read_sandbox(setup, file, root, f"{key}.{name}", inner)
    elif kind in ("denyread", "denywrite", "denieddomains") and isinstance(value, list):
        for text in filter(None, value):
            with setup.reading(file, f"{key} {text}", guard=True) as use:
                use({"deny": sandbox_rules(kind, str(text), root, setup)}, restricts=True)
                if kind != "denieddomains":
                    what = f"{key} for a file that a program opens by itself"
                    setup.note(file, what, "Treadle's rules see only the paths that a call names", guard=True)
    else:
        _note_unknown(setup, file, key, value)


def _read_permission(setup: Setup, file: Path, root: Path, key: str, text: str) -> None:
    grants = (kind := letters_of(key)).startswith(("allow", "additional", "defaultmode", "disable"))
    with setup.reading(file, f"{key} {text}", guard=not grants) as use:
        if kind in ("allow", "ask", "deny"):
            use({kind: rules_for(text, kind, root, setup)}, restricts=kind != "allow")
        elif kind == "additionaldirectories":
            use({"writable_roots": [text]})
        elif kind == "defaultmode" and letters_of(text) in MODES:
            use(MODES[letters_of(text)], restricts=True)
        else:
            raise ValueError(UNKNOWN)


def _read_server_list(setup: Setup, file: Path, key: str, value: Any) -> None:
    """An entry that cannot be read is left out, so a broken list of allowed servers allows none."""
    lists, allows = setup.server_lists, letters_of(key) == "allowedmcpservers"
    first = next(iter(lists.allowed), file)
    locked = lists.managed_only and not file.is_relative_to(machine_folder())
    if allows and (locked or (file.parent in setup.of_project and first.parent not in setup.of_project)):
        setup.note(file, key, "it may not add to the list of the machine or the user")
        return
    listed = (lists.allowed if allows else lists.denied).setdefault(file, [])
    setup.note(file, key, "")
    for entry in value if isinstance(value, list) else [value]:
        with setup.reading(file, f"an entry of {key}", guard=True):
            meant = entry if allows else _denied_server(entry)
            listed.append(convert(map_strings(meant, lambda text: filled(text, os.environ)), ListedServer))


def _denied_server(entry: Any) -> Any:
    """An entry as it is meant. A bare name or an extra key does not void a denial, as it does a permission."""
    if not isinstance(entry, dict):
        return {"serverName": entry}
    return {key: entry[key] for key in ListedServer.__struct_encode_fields__ if key in entry} or entry


def _read_servers(setup: Setup, file: Path) -> None:
    with setup.reading(file, "MCP servers", guard=True):
        text = file.read_bytes().removeprefix(b"\xef\xbb\xbf").strip() if os.path.isfile(file) else b""
        general = json.decode(text or b"{}", type=_Servers)
        local = json.decode(general.projects.get(str(setup.workspace), b"{}"), type=_Servers)
        off = dict.fromkeys((*local.disabled_mcp_servers, *local.disabled_mcpjson_servers), OFF)
        _use_servers(setup, file, general.mcp_servers | local.mcp_servers | off)


def _use_servers(setup: Setup, file: Path, servers: Any, prefix: str = "") -> None:
    for name, entry in convert(servers, dict[str, Layer]).items():
        with setup.reading(file, f"server {name}", guard=True) as use:
            settings, unused = server_entry(name, entry)
            use({"mcp_servers": {prefix + name: settings}}, restricts=entry == OFF)
            setup.note_unused(file, unused)


def _read_plugin(setup: Setup, full_name: str) -> None:
    registry, name = home_of("claude") / "plugins/installed_plugins.json", full_name.partition("@")[0]
    with setup.reading(registry, f"plugin {full_name}", guard=True) as use:
        installed = convert(setup.load(registry, parse_json, "JSON").get("plugins", {}), dict[str, list[Layer]])
        here = [it for it in installed.get(full_name, ()) if it.get("projectPath") in (None, str(setup.workspace))]
        if not (here and (root := Path(str(here[-1].get("installPath")))).is_dir()):
            raise ValueError("it is not installed for this project")
        use({})
        manifest = setup.load(file := root / ".claude-plugin/plugin.json", parse_json, "JSON")
        for key in sorted(manifest.keys() - {"name", *PLUGIN_PARTS}):
            setup.note(file, key)
        for key, usual in PLUGIN_PARTS.items():  # the manifest adds to the usual place, by paths or in full
            for part in [usual, *(more if isinstance(more := manifest.get(key, []), list) else [more])]:
                if key in KINDS:
                    setup.places.append(Place(key, root / str(part), None, f"{name}:", root))
                    continue
                table = part if isinstance(part, dict) else setup.load(root / str(part), parse_json, "JSON")
                table = map_strings(table.get(key, table), lambda it: it.replace("${CLAUDE_PLUGIN_ROOT}", str(root)))
                if key == "hooks":
                    read_hooks(setup, file, table, root)
                else:
                    _use_servers(setup, file, table, f"plugin_{name}_")

"""Write the tables of settings.md from the code: python docs/write_settings.py"""

import json
from pathlib import Path

from farfield.core.assignments import flatten
from farfield.core.search import ranges
from farfield.core.settings import SECTIONS, AutoSettings, PageSettings
from farfield.methods.registry import built_in
from farfield.study.resolution import packaged_tables

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- All below is written by write_settings.py. -->\n"


def shown(value):
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def settings_table(sections):
    lines = ["| Name | Default | Meaning | Search range |", "|---|---|---|---|"]
    for section, kind in sections.items():
        defaults, searched = kind().model_dump(mode="json"), ranges(kind)
        for name, field in kind.model_fields.items():
            cells = [f"`{section}.{name}`", f"`{shown(defaults[name])}`", field.description, searched.get(name, "")]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def presets_table():
    lines = ["| Preset | For | About | What it sets |", "|---|---|---|---|"]
    for name, preset in packaged_tables("presets").items():
        for task in ("classification", "segmentation"):
            if task in preset:
                values = ", ".join(f"{key}={shown(value)}" for key, value in flatten(preset[task]).items())
                lines.append(f"| `{name}` | {task} | {preset['about']} | {values} |")
    return "\n".join(lines)


def tables():
    shared = settings_table(SECTIONS | {"auto": AutoSettings, "page": PageSettings})
    methods = settings_table({name: method.Settings for name, method in built_in().items()})
    parts = {"Presets": presets_table(), "Shared settings": shared, "The methods' settings": methods}
    return "".join(f"\n## {title}\n\n{table}\n" for title, table in parts.items())


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + tables(), "utf-8")

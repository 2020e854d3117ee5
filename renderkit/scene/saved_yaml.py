"""The text of the scene.yaml that is saved beside a model file. Nothing here imports torch."""

from typing import Any

import yaml

from renderkit.scene.source import MODEL_FILE


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, but for a list of keyframes, which have a line each."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        node = self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        for item in node.value:
            if isinstance(item, yaml.MappingNode):
                node.flow_style, item.flow_style = False, True
        return node


_Dumper.add_representer(list, _Dumper.represent_list)


def dump_scene_yaml(document: dict[str, Any], model_file: str = MODEL_FILE) -> str:
    """The YAML for the `scene` of a model's header, with the model as each object's `file`."""
    objects = {name: {**settings, "file": model_file} for name, settings in document["objects"].items()}
    return yaml.dump({**document, "objects": objects}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

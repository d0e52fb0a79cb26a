"""Takes a model's vision and audio towers out of it for training on text, and puts them back to export it."""

from torch import Tensor, nn

from lmstream.engine.model.types import PreTrainedModel


def find_towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns, by path, the modules that text never passes through."""
    if model.config.is_encoder_decoder:
        return {}
    return _beside_text_model(model) or _inside_text_model(model)


def _beside_text_model(model: PreTrainedModel) -> dict[str, nn.Module]:
    kind = type(model.config.get_text_config())
    if kind is type(model.config):
        return {}
    paths = (path for path, each in model.named_modules() if type(getattr(each, "config", None)) is kind)
    if not (text_path := next(paths, None)):
        return {}
    parent_path = text_path.rpartition(".")[0]
    text, parent = model.get_submodule(text_path), model.get_submodule(parent_path)
    # If the text model stands at the top and has no head of its own, the task's head is among its neighbours.
    beside_head = parent is model and text.get_output_embeddings() is None

    def is_tower(module: nn.Module) -> bool:
        if hasattr(module, "base_model_prefix"):  # a transformers model of its own, such as SigLIP
            return True
        # The others are projectors, unless they look up tokens, as Gemma 3n's do.
        return not beside_head and not any(isinstance(each, nn.Embedding) for each in module.modules())

    return {
        f"{parent_path}.{name}".removeprefix("."): each
        for name, each in parent.named_children()
        if each is not text and is_tower(each)
    }


def _inside_text_model(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Phi-4 keeps its towers in its embedding layer. They are known by their configs."""
    kinds = {type(getattr(model.config, name, None)) for name in ("vision_config", "audio_config")}
    return {
        path: each
        for path, each in model.named_modules()
        if hasattr(each, "base_model_prefix") and type(each.config) in kinds
    }


def tower_tensors(towers: dict[str, nn.Module]) -> dict[str, Tensor]:
    return {
        f"{path}.{name}": each for path, tower in towers.items() for name, each in tower.state_dict().items()
    }


def detach_towers(model: PreTrainedModel) -> None:
    """Moves the towers to `model.towers`, where no device, optimizer or adapter finds them."""
    model.towers = find_towers(model)
    model.carried = tower_tensors(model.towers)
    for path in model.towers:
        _set_module(model, path, None)


def attach_towers(model: PreTrainedModel) -> None:
    for path, tower in model.towers.items():
        _set_module(model, path, tower)
    for name in tower_tensors(model.towers):
        model.carried.pop(name, None)
    model.towers = {}


def _set_module(model: nn.Module, path: str, module: nn.Module | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)

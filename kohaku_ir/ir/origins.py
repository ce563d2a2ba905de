"""What the name of a layer tells: its place among the model's modules, and its part of a training step."""

PARTS = ("forward", "backward", "update")


def part_of(origin: str) -> str:
    if origin.endswith(" (update)"):
        return "update"
    return "backward" if origin.rpartition(".")[2] == "grad" else "forward"

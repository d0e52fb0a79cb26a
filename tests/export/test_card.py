import shutil

from huggingface_hub import ModelCard
from PIL import Image

from tests.kit import NOTIFY, STEADY, column
from tools import tiny


def test_the_card_has_the_figures_and_nothing_private(bench):
    base = shutil.copytree(bench.model, bench.folder / "secret-base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    corpus = bench.write("secret-corpus/secret-name.txt", tiny.prose(3000))
    private = [
        f"model.name={base}",
        f"data.train={corpus}",
        "sample.prompts=[secret]",
        "data.cache=secret-cache",
    ]
    run = bench.train(*STEADY, *private, NOTIFY, "train.steps=4", "run=runs/<img src=x>")
    card = ModelCard.load(run / "model/README.md")
    before, after = column(run, "loss", "eval")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", None)
    assert f"| loss | {before:.4f} | {after:.4f} |" in card.text
    assert "| tokens trained on | 1,024 |" in card.text
    assert "| `train.lr` | `0.001` |" in card.text
    for word in ("secret", str(bench.folder), "alerts", "<img", tiny.prose(3000)[:12]):
        assert word not in card.content
    assert {(0x33, 0x66, 0xCC), (0xCC, 0x66, 0x00)} <= {
        colour for _, colour in Image.open(run / "model/loss.png").convert("RGB").getcolors(10**6)
    }

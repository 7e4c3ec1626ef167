import re
import sys
import types

import torch

from tests.support import generating


def test_the_stage_files_generate_by_themselves(monkeypatch):
    model, folder = generating.shared("gpt2")
    prompt = generating.prompts(model, 1)["input_ids"]
    expected = model.generate(
        prompt, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )

    def pipeline_in(folder):
        with monkeypatch.context() as patch:
            for name in ("stage_00", "stage_01", "totals", "pipeline"):
                text = (folder / f"{name}.py").read_text()
                assert not re.search(r"^(from|import) (autopart|transformers)", text, re.MULTILINE)
                patch.setitem(sys.modules, name, module := types.ModuleType(name))
                exec(text, vars(module))
            (built := module.Pipeline().eval()).load_weights(model.state_dict())
            return built

    prefill, decode = pipeline_in(folder), pipeline_in(folder / "decode")
    with torch.no_grad():
        cache = prefill(prompt, torch.ones_like(prompt), torch.arange(9)[None])
        found = [cache.pop("logits")]
        for total in range(10, 13):
            cache = {
                name: torch.nn.functional.pad(each, (0, 0, 0, 1)) for name, each in cache.items()
            }
            token, mask = expected.sequences[:, total - 1 : total], torch.ones(1, total).long()
            found.append(decode(token, mask, torch.tensor([[total - 1]]), **cache)["logits"])
    torch.testing.assert_close(tuple(found), expected.logits, rtol=1e-4, atol=1e-4)


def test_decode_copies_no_shared_keys():
    for path in (generating.shared("llama")[1] / "decode").glob("stage_*.py"):
        assert not re.search(
            r"grouped_attention|(keys|values)\[:, :, None\]|\.clone", path.read_text()
        )


def test_layers_share_a_class_although_each_has_its_cache():
    folder = generating.shared("llama")[1]
    for path in (*folder.glob("stage_*.py"), *folder.glob("decode/stage_*.py")):
        assert path.read_text().count("class LlamaAttention(") == 1
        assert not re.search(r"class \w+_\d", path.read_text())

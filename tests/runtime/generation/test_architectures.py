import pytest

from tests.support import generating, parity

slow = pytest.mark.end_to_end
OTHERS = (
    "gemma2 gemma3_text qwen3 opt bloom falcon gpt_neo gpt_neox mpt gpt_oss deepseek_v3 m2m_100"
)


@pytest.mark.parametrize(
    "name",
    [
        *("gpt2", "llama", "mistral", "t5", "whisper"),
        *(pytest.param(name, marks=slow) for name in ("mixtral", "bart", *OTHERS.split())),
    ],
)
def test_greedy_and_beams_equal_the_originals(name):
    model, folder = generating.shared(name)
    generating.assert_generates_alike(folder, model, *generating.usual_calls(model))
    parity.assert_tidy(folder)
    parity.assert_tidy(folder / "decode")

import pytest
import transformers

from tests.support.families import save_family
from tests.support.uploads import IDS, assert_serves


@pytest.mark.skipif("deepseek_v32" not in transformers.CONFIG_MAPPING, reason="this transformers lacks the family")
def test_a_long_prompt_keeps_the_keys_that_transformers_keeps(tmp_path):
    assert_serves(tmp_path, save_family("deepseek_v32", tmp_path), ids=IDS * 45)

import pytest

pytest.register_assert_rewrite("support", "plain_text", "crash")

"""What a release offered is still offered."""

from tests.support.interface import describe_interface
from tests.support.models import FIXTURES


def test_every_released_name_parameter_flag_and_json_field_exists(tiny):
    released = set((FIXTURES / "released/interface.txt").read_text().splitlines())
    assert released - describe_interface(tiny()) == set()

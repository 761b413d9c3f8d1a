import pytest


@pytest.fixture(autouse=True)
def default_rules(monkeypatch):
    """Start from the default rules, and undo set_machine afterwards."""
    for variable in "MC2EMU_MACHINE", "HCCL_BUFFSIZE", "HCCL_DETERMINISTIC":
        monkeypatch.setenv(variable, "")

"""The built-in policies, registered as any plugin's are."""

from xbottleneck.hookspecs import Register, hookimpl
from xbottleneck.policies import scoring


@hookimpl
def register_policies(register: Register) -> None:
    register("random", lambda: scoring.random)
    register("uncertain", lambda: scoring.uncertain)
    register("expected_change", lambda: scoring.expected_change)
    register("oracle", lambda: scoring.oracle)

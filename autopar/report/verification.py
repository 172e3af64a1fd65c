"""What a verification found, in words."""

from autopar.verify.verification import Verification

_MOST_NAMED = 5


def describe_verification(result: Verification) -> str:
    if result.reason:
        return f"The plan is unverified: {result.reason}"
    if result.ok:
        verdict = (
            f"Verified: the loss, {result.gradients} gradients and their norm match one process "
            f"(largest relative error {result.max_error:.1e})."
        )
    else:
        more = len(result.mismatches) - _MOST_NAMED
        verdict = (
            f"MISMATCH: {', '.join(result.mismatches[:_MOST_NAMED])}{f' and {more} more' * (more > 0)} "
            f"differ from one process {result.mismatch}. Do not train with this plan."
        )
    lines = [f"  covered: {line}" for line in result.covered]
    return "\n".join([verdict, *lines, *(f"  not covered: {line}" for line in result.not_covered)])
